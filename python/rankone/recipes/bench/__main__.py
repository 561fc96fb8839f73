import argparse

from . import add_arguments, run

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m rankone.recipes.bench")
    add_arguments(parser)
    raise SystemExit(run(parser.parse_args()))
