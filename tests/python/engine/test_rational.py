"""The polar factor from one inverse. The accuracy table has it as "muon-rational"."""

import pytest
import torch

import rankone
from rankone.check import reference
from spectra import gaussian, relative_error, sample
from trajectory import TOLERANCE, assert_within, first_directions, follow_preset, make_weights

needs_our_products = pytest.mark.skipif(
    rankone.build_info()["isa"] == "default", reason="our own products need AVX2"
)
# One tile; one block of the factorization; several patches; several slices of each sum.
SHAPES = [(9, 100), (60, 41), (130, 300), (270, 259), (530, 540)]


def rational(m, **options):
    return rankone.orthogonalize(m, polar="rational", **options)


def badly_scaled(shape):
    """Rows and columns from 1 to 1e-8."""
    rows, columns = (torch.logspace(0, -8, n)[gaussian(n, n).argsort()] for n in shape)
    return rows[:, None] * gaussian(shape, 0) * columns


def matrix_of(kind, shape):
    return (badly_scaled(shape) if kind == "badly-scaled" else sample(kind, shape)).float()


def test_singular_values_from_the_floor_on_end_within_044_of_one(device, fused):
    values = torch.cat([torch.logspace(-2.39, -0.2, 31), torch.zeros(1)]).double()
    batch = torch.diag_embed(torch.stack([values, (1 - values**2).sqrt()], dim=1))
    result = rational(batch.float().to(device), fused=fused).diagonal(dim1=1, dim2=2).flatten()
    assert result[-2] == 0
    distances = (result[result != 0] - 1).abs()
    assert len(distances) == 63
    assert 0.44 < distances.max() < 0.445


@pytest.mark.parametrize(
    ("kind", "in_int16"),
    [
        ("gaussian", 1e-3),
        ("slow-decay", 1e-3),
        ("fast-decay", 2e-3),
        ("badly-scaled", 2e-3),
        ("rank-one", 2e-3),
        ("constant", 2e-2),
    ],
)
def test_each_precision_stays_within_its_error_bound(kind, in_int16):
    for shape in SHAPES:
        matrix = matrix_of(kind, shape)
        expected, portable = reference.rational(matrix), rational(matrix, fused=False)
        assert relative_error(portable, expected) <= 1e-3, shape
        assert relative_error(rational(matrix, ns_dtype=torch.float32), portable) <= 1e-3, shape
        assert relative_error(rational(matrix, ns_dtype=torch.int16), expected) <= in_int16, shape


@pytest.mark.parametrize("preset", ["normuon", "snsu"])
@pytest.mark.parametrize("dtype", TOLERANCE, ids=["fp32", "fp64"])
def test_muons_relatives_follow_the_equations(preset, dtype, device, fused):
    weights = make_weights([(48, 16), (16, 48), (33, 15), (140, 90)], device, dtype)
    updates = follow_preset(preset, weights, kind="slow-decay", polar="rational", fused=fused)
    assert_within(updates, TOLERANCE[dtype])


@pytest.mark.parametrize("shape", [(9, 100), (60, 41), (70, 130), (270, 259)], ids=str)
def test_a_nan_spoils_its_whole_matrix_and_no_other(shape, device, fused):
    matrix = matrix_of("gaussian", shape)
    batch = torch.stack([matrix, matrix, 0 * matrix, matrix]).to(device)
    batch[0, -1, -1], batch[1, 3, 5] = torch.nan, torch.inf
    *spoiled, zero, clean = first_directions(
        "muon-rational", batch, ns_dtype=None, adjust_lr_fn="none", fused=fused
    )
    assert all(result.isnan().all() for result in spoiled)
    assert (zero == 0).all()
    assert relative_error(clean, reference.rational(matrix)) <= 1e-3


@pytest.mark.parametrize("scale", [1e-40, 1e-30, 1e-17, 1e37])
def test_any_finite_scale_is_factored(scale, device, fused):
    matrix = scale * matrix_of("rank-one", (70, 200)).sign()
    result = rational(matrix.to(device), fused=fused)
    if scale < torch.finfo(torch.float32).tiny:  # Denormals may count as zero.
        assert result.abs().max() < 1e-20
    else:
        assert relative_error(result, reference.rational(matrix)) <= 2e-2


@pytest.mark.parametrize("shape", [(2, 2**21 + 1), (60_001, 3), (17, 100_003)], ids=str)
def test_a_long_sum_of_like_terms_is_factored(shape, device, fused):
    # The Gram matrix is singular, and the terms of each of its sums all round the same way.
    rows = (1 + gaussian((min(shape), 1), 0).abs()).expand(sorted(shape))
    matrix = (rows if shape[0] < shape[1] else rows.T).float()
    result = rational(matrix.to(device), fused=fused)
    assert relative_error(result, reference.rational(matrix)) <= 2e-2


@needs_our_products
@pytest.mark.parametrize("ns_dtype", [torch.int16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("shape", [(9, 100), (130, 300), (530, 540)], ids=str)
def test_threads_and_neighbours_do_not_change_a_bit(shape, ns_dtype):
    batch = gaussian((3, *shape), 0).to(torch.promote_types(ns_dtype, torch.float32))
    before, results = torch.get_num_threads(), []
    try:
        for threads, count in [(1, 1), (2, 1), (2, 3), (5, 1)]:
            torch.set_num_threads(threads)
            results.append(first_directions("muon-rational", batch[:count], ns_dtype=ns_dtype)[0])
    finally:
        torch.set_num_threads(before)
    assert all(torch.equal(result, results[0]) for result in results)


@needs_our_products
def test_ns_dtype_decides_between_int16_and_float32():
    matrix = matrix_of("slow-decay", (70, 200))
    exact, rounded = (rational(matrix, ns_dtype=each) for each in (torch.float32, torch.int16))
    expected = reference.rational(matrix)
    assert relative_error(exact, expected) < 0.2 * relative_error(rounded, expected)


def test_auto_is_rational_on_a_cpu_alone(device, fused):
    matrix = matrix_of("gaussian", (20, 30)).to(device)
    meant = "rational" if device.type == "cpu" else "newton_schulz"
    results = {
        polar: rankone.orthogonalize(matrix, polar=polar, fused=fused)
        for polar in ("auto", "rational", "newton_schulz")
    }
    assert torch.equal(results["auto"], results[meant])
    assert torch.equal(rankone.orthogonalize(matrix, fused=fused), results["newton_schulz"])
    assert relative_error(results["rational"], results["newton_schulz"]) > 0.1


@pytest.mark.parametrize(("polar", "factors"), [("auto", False), ("rational", True)])
def test_an_accelerator_factors_only_when_asked_to(polar, factors):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as trace:
        rankone.orthogonalize(torch.empty(300, 600, device="meta"), polar=polar)
    names = {event.name for event in trace.events()}
    assert ("aten::linalg_cholesky_ex" in names) == factors
    assert "aten::cholesky_inverse" not in names  # It would make the host wait.


@pytest.mark.parametrize(
    "given", [{"ns_steps": 4}, {"ns_coefficients": "polar_express"}, {"ns_dtype": torch.float32}]
)
def test_auto_keeps_newton_schulz_for_its_arguments(given):
    matrix = matrix_of("gaussian", (20, 30))
    expected = rankone.orthogonalize(matrix, **given)
    assert torch.equal(rankone.orthogonalize(matrix, polar="auto", **given), expected)


@pytest.mark.parametrize("potential", [rankone.potentials.Nuclear, rankone.potentials.SplitNuclear])
def test_the_potentials_take_it(potential):
    matrix = matrix_of("gaussian", (21, 30))  # Its rows do not divide into blocks.
    assert torch.equal(potential(polar="rational").direction(matrix), rational(matrix))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"polar": "svd"}, "polar must be .* but got 'svd'"),
        ({"polar": "rational", "ns_steps": 3}, "ns_steps.*defaults"),
        ({"polar": "rational", "ns_coefficients": "polar_express"}, "ns_coefficients.*defaults"),
        ({"polar": "rational", "ns_dtype": torch.float16}, "ns_dtype must be.*but got Half"),
        ({"polar": "rational", "ns_dtype": torch.bfloat16}, "ns_dtype must be.*but got BFloat16"),
    ],
)
def test_what_it_cannot_honour_is_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        rankone.orthogonalize(torch.ones(3, 4), **settings)
    with pytest.raises(ValueError, match=message):
        rankone.Muon(make_weights([(3, 4)], "cpu"), **settings)
