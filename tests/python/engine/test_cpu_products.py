"""Newton-Schulz on the CPU's own products: 16-bit integers, and float32 on thin matrices."""

import pytest
import torch

import rankone
from rankone.check import reference
from spectra import gaussian, relative_error, sample
from trajectory import first_directions

needs_integer_tiles = pytest.mark.skipif(
    rankone.build_info()["isa"] == "default", reason="int16 products need AVX2"
)
# Each has ragged tiles, and all but the first have several patches.
SHAPES = [(70, 70), (261, 259), (130, 600), (530, 270)]


def in_int16(matrix, **options):
    return rankone.orthogonalize(matrix, ns_dtype=torch.int16, **options)


def scales(length, seed):
    """From 1 to 1e-8, shuffled."""
    return torch.logspace(0, -8, length, dtype=torch.float64)[gaussian(length, seed).argsort()]


def matrix_of(kind, shape):
    rows, columns = scales(shape[0], 1)[:, None], scales(shape[1], 2)
    factor = {
        "scaled-rows": rows,
        "scaled-columns": columns,
        "scaled-both": rows * columns,
        "heavy-tails": (3 * gaussian(shape, 3)).exp(),
    }.get(kind)
    return (sample(kind, shape) if factor is None else factor * gaussian(shape, 0)).float()


# A lone singular value of 1 lies where the polynomials are steepest.
@pytest.mark.parametrize(
    ("kind", "jordan", "polar_express"),
    [
        ("gaussian", 1e-3, 1e-3),
        ("slow-decay", 1e-2, 1e-2),
        ("fast-decay", 1e-2, 2e-2),
        ("exponential-decay", 1e-2, 2e-2),
        ("scaled-rows", 2e-2, 3e-2),
        ("scaled-columns", 2e-2, 3e-2),
        ("scaled-both", 2e-2, 3e-2),
        ("heavy-tails", 1e-2, 1e-2),
        ("rank-one", 5e-2, 0.15),
        ("constant", 5e-2, 0.15),
    ],
)
def test_int16_stays_within_its_error_bounds(kind, jordan, polar_express):
    for shape in SHAPES:
        matrix = matrix_of(kind, shape)
        for name, bound in [("jordan", jordan), ("polar_express", polar_express)]:
            expected = reference.newton_schulz(matrix, ns_coefficients=name)
            assert relative_error(in_int16(matrix, ns_coefficients=name), expected) <= bound, shape


# Equal entries give the largest sums that the scaling allows, and all of one sign.
@pytest.mark.parametrize("kind", ["constant", "rank-one", "fast-decay", "scaled-both"])
@pytest.mark.parametrize("shape", [(6, 2**17), (2**17 - 1, 7)], ids=str)
@needs_integer_tiles
def test_long_int16_sums_do_not_overflow(kind, shape):
    matrix = matrix_of(kind, shape)
    assert relative_error(in_int16(matrix), reference.newton_schulz(matrix)) <= 1e-2


@pytest.mark.parametrize("steps", [0, 1, 2, 3, 4, 6, 9])
def test_int16_takes_any_shape_and_number_of_steps(steps):
    for shape in [(1, 1), (1, 70), (70, 1), (33, 33), (31, 290), (290, 65)]:
        matrix = matrix_of("gaussian", shape)
        expected = reference.newton_schulz(matrix, ns_steps=steps)
        assert relative_error(in_int16(matrix, ns_steps=steps), expected) <= 1e-2, shape


@pytest.mark.parametrize("shape", [(70, 70), (40, 300), (300, 40), (9, 100)], ids=str)
@pytest.mark.parametrize("ns_dtype", [torch.int16, torch.float32], ids=str)
def test_a_nan_spoils_its_whole_matrix_and_no_other(shape, ns_dtype):
    matrix = matrix_of("gaussian", shape)
    batch = torch.stack([matrix, matrix, 0 * matrix, matrix])
    batch[0, -1, -1], batch[1, 3, 5] = torch.nan, torch.inf
    *spoiled, zero, clean = rankone.orthogonalize(batch, ns_dtype=ns_dtype)
    assert all(result.isnan().all() for result in spoiled)
    assert (zero == 0).all()
    assert relative_error(clean, reference.newton_schulz(matrix)) <= 1e-3


@pytest.mark.parametrize("scale", [1e-17, 1e-30, 1e-35])
def test_int16_takes_a_matrix_far_below_eps(scale):
    matrix = scale * matrix_of("gaussian", (70, 200))
    assert relative_error(in_int16(matrix), reference.newton_schulz(matrix)) <= 1e-3


@needs_integer_tiles
@pytest.mark.parametrize("shape", [*SHAPES, (16, 700), (700, 12)], ids=str)
def test_threads_and_neighbours_do_not_change_a_bit(shape):
    gradients = [gaussian(shape, seed).float() for seed in range(3)]
    before, results = torch.get_num_threads(), []
    try:
        for threads, count in [(1, 1), (2, 1), (2, 3), (5, 1)]:
            torch.set_num_threads(threads)
            ns_dtype = torch.int16 if min(shape) > 16 else None
            results.append(first_directions("muon", gradients[:count], ns_dtype=ns_dtype)[0])
    finally:
        torch.set_num_threads(before)
    assert all(torch.equal(result, results[0]) for result in results)


@needs_integer_tiles
def test_ns_dtype_decides_between_int16_and_float32():
    large, small = matrix_of("gaussian", (64, 200)), matrix_of("gaussian", (63, 200))
    for matrix in (large, small):
        exact = rankone.orthogonalize(matrix, ns_dtype=torch.float32)
        assert 1e-5 <= relative_error(in_int16(matrix), exact) <= 1e-3
    assert torch.equal(rankone.orthogonalize(small), exact)
    if rankone.build_info()["isa"] == "avx512":  # Some older cores with AVX2 keep to float32.
        assert torch.equal(rankone.orthogonalize(large), in_int16(large))


def test_int16_is_float32_without_our_kernels_and_never_narrows_float64():
    matrix = matrix_of("gaussian", (70, 200))
    portable = rankone.orthogonalize(matrix, ns_dtype=torch.float32, fused=False)
    assert torch.equal(in_int16(matrix, fused=False), portable)
    assert relative_error(in_int16(matrix.double()), reference.newton_schulz(matrix)) <= 1e-9


def test_int16_is_refused_off_the_cpu():
    with pytest.raises(ValueError, match=r"ns_dtype int16 runs only on a CPU.*meta"):
        in_int16(torch.empty(70, 70, device="meta"))


def test_int16_survives_a_checkpoint():
    weight = torch.nn.Parameter(torch.zeros(8, 8))
    restored = rankone.Muon([weight])
    restored.load_state_dict(rankone.Muon([weight], ns_dtype=torch.int16).state_dict())
    assert restored.param_groups[0]["ns_dtype"] is torch.int16


@pytest.mark.parametrize("side", [1, 3, 4, 8, 12, 13, 16, 17, 28, 29])
def test_thin_matrices_follow_the_equations(side):
    for length in (side, side + 1, 95, 1300):
        for shape in [(side, length), (length, side)]:
            matrix = matrix_of("slow-decay", shape)
            result = rankone.orthogonalize(matrix, ns_dtype=torch.float32)
            assert relative_error(result, reference.newton_schulz(matrix)) <= 1e-3, shape


@pytest.mark.parametrize(
    "kind", ["gaussian", "fast-decay", "exponential-decay", "scaled-both", "rank-one", "constant"]
)
def test_long_thin_matrices_keep_float32s_accuracy(kind):
    for shape in [(16, 4096), (4096, 16), (1030, 5), (8, 2**16)]:
        matrix = matrix_of(kind, shape)
        expected = reference.newton_schulz(matrix)
        assert relative_error(rankone.orthogonalize(matrix), expected) <= 1e-3, shape
