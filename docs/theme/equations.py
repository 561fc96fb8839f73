"""An MkDocs hook that turns equations into MathML, which browsers draw with no script."""

import html
import re

from latex2mathml.converter import convert

# What pymdownx.arithmatex makes of $...$ and of $$...$$.
EQUATION = re.compile(r'<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>', re.DOTALL)


def on_page_content(content: str, **_: object) -> str:
    def drawn(equation: re.Match[str]) -> str:
        tag, latex = equation.groups()
        mathml = convert(html.unescape(latex), display="block" if tag == "div" else "inline")
        return f'<{tag} class="arithmatex">{mathml}</{tag}>'

    return EQUATION.sub(drawn, content)
