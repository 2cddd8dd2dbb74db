import fuzz_aliases
import fuzz_folds
import fuzz_gradients
import fuzz_loops
import fuzz_products
import fuzz_programs
import fuzz_resized_loops
import fuzz_scratch
import fuzz_sizes
import fuzz_stencils
import fuzz_steps
import fuzz_time_loops
import fuzz_transforms
import fuzz_writes
import pytest
from fuzz import check_seed

BATCH = 20


@pytest.mark.parametrize("first", range(0, 100, BATCH))
def test_random_programs_agree_with_numpy(first):
    ran = sum(map(check_seed, range(first, first + BATCH)))
    assert ran >= BATCH - 2


@pytest.mark.parametrize("first", range(0, 60, 20))
def test_random_writes_agree_with_numpy(first):
    assert sum(map(fuzz_writes.check_seed, range(first, first + 20))) >= 15


def test_random_writes_stop_where_an_error_is_raised():
    assert sum(map(fuzz_writes.check_failure, range(40))) >= 30


def test_random_transforms_agree_with_numpy():
    assert sum(map(fuzz_transforms.check_seed, range(20))) >= 14


@pytest.mark.parametrize("first", range(0, 200, 50))
def test_whole_programs_behave_as_plain_python(first):
    for seed in range(first, first + 50):
        fuzz_programs.check(seed)


@pytest.mark.parametrize("first", range(0, 75, 25))
def test_loops_behave_as_plain_python(first):
    native = fuzz_loops.TALLY["native"]
    for seed in range(first, first + 25):
        fuzz_loops.check(seed)
    assert fuzz_loops.TALLY["native"] - native > 40


def test_branches_on_a_step_number_behave_as_plain_python():
    native = fuzz_loops.TALLY["native"]
    for seed in range(20):
        fuzz_steps.check(seed)
    assert fuzz_loops.TALLY["native"] - native > 80


@pytest.mark.parametrize(("fuzzer", "least"), [(fuzz_folds, 10), (fuzz_scratch, 3)], ids=["reduce", "reuse an array"])
def test_loops_that_may_be_threaded_behave_as_plain_python(fuzzer, least):
    threaded = fuzzer.TALLY["threaded"]
    for seed in range(30):
        fuzzer.check(seed)
    assert fuzzer.TALLY["threaded"] - threaded > least


def test_gradients_of_loops_agree_with_finite_differences():
    assert [fuzz_gradients.check(seed) for seed in range(10)].count("compared") >= 4


@pytest.mark.parametrize("seeds", [range(15), [*range(15, 30), 133]])
def test_chains_of_stencils_are_exact(seeds):
    assert all(map(fuzz_stencils.check_seed, seeds))


def test_stacks_of_products_are_exact():
    assert all(map(fuzz_products.check_seed, range(8)))


def test_time_loops_are_exact_when_skewed():
    assert all(map(fuzz_time_loops.check_seed, range(24)))
    assert fuzz_time_loops.TALLY["skewed"] >= 4


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::fusedflow.errors.PerformanceWarning")
def test_a_family_acts_as_a_fresh_capture_does():
    assert all(map(fuzz_sizes.check_seed, range(12)))
    assert fuzz_sizes.TALLY["shared"] >= 30
    assert not fuzz_sizes.TALLY["regrouped"]


def test_loops_behave_as_plain_python_when_their_arrays_change_length():
    assert all(map(fuzz_resized_loops.check_seed, range(5)))
    assert fuzz_resized_loops.TALLY["shared"] >= 5


@pytest.mark.parametrize("first", range(0, 300, 100))
def test_views_share_memory_as_in_numpy(first):
    assert all(map(fuzz_aliases.check_seed, range(first, first + 100)))
