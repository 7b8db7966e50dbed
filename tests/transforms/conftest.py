import pytest
from harness import ON_XLA

# XLA compiles each derivative for seconds, so by default it runs only the tests whose names have one of these.
ON_XLA_BY_DEFAULT = (
    "test_transform[",
    "test_an_untaken_side_makes_no_nan[both",
    "test_any_operand_has_its_lanes_anywhere[(1",
    "test_randomness[different",
    "test_second_order[product",
    "test_forward_mode[several",
    "test_gradient_through_an_earlier_graph[of_the_result",
    "test_it_is_compiled_once_for_every_length[vmap",
)


def pytest_itemcollected(item):
    if ON_XLA and not item.name.startswith(ON_XLA_BY_DEFAULT):
        item.add_marker(pytest.mark.full)
