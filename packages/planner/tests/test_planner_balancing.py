import itertools
import random
import sys

import numpy as np
import pytest

from meshloom.planner import PlanError, Schedule, balance, read_layers, score
from meshloom.planner.balancing import solver
from meshloom.planner.balancing.integer_program import IntegerProgram
from meshloom.planner.balancing.problem import KINDS
from meshloom.planner.balancing.tabu import TabuSearch

SHAPES = [
    ("1f1b", 3, 1, 6),
    ("interleaved", 2, 2, 4),
    ("low_memory", 2, 3, 4),
    ("zbv", 2, 2, 5),
    ("gpipe", 4, 1, 3),
    ("zero_bubble", 3, 1, 6),
    ("dualpipev", 2, 2, 4),
    ("1f1b", 1, 1, 2),
]


def random_problem(seed, counts):
    """A problem whose limit lies between what the even split needs with and without recompute."""
    rng = random.Random(seed)
    ends = [
        {"name": role, "type": role, "nb_layer": 1, "time": rng.randint(0, 30)}
        | {"memory_parameter": rng.randint(0, 200)}
        for role in ("HEAD", "TAIL")
    ]
    body = [
        {"name": f"kind{index}", "type": "BODY", "nb_layer": count, "time": rng.randint(4, 20)}
        | {"memory_parameter": rng.randint(10, 90), "memory_activation": rng.randint(60, 99)}
        | {"memory_recompute": 4, "memory_select_rec": rng.choice([None, 45])}
        for index, count in enumerate(counts)
    ]
    content, schedule = {"layers_description": ends + body}, Schedule(*SHAPES[seed % len(SHAPES)])
    evens = [solver.score_even_split(read_layers(content, schedule, limit)) for limit in (1, 1e9)]
    least, most = (max(even.simulation.peak_memory) for even in evens)
    return read_layers(content, schedule, least + rng.random() * (most - least))


def every_valid_time(problem):
    layers = [index for index, x in enumerate(problem.layers) for _ in range(x.count)]
    kinds = [[KINDS.index(kind) for kind in problem.layers[index].options] for index in layers]
    cells = range(problem.schedule.cells)
    for places in itertools.combinations_with_replacement(cells, len(layers)):
        for choice in itertools.product(*kinds) if set(cells[1:-1]) <= set(places) else ():
            counts = problem.empty()
            np.add.at(counts, (layers, choice, places), 1)
            if problem.fits(simulation := problem.simulate(counts)):
                yield simulation.step_time


@pytest.mark.parametrize("seed", range(8))
def test_the_program_and_the_search_each_find_what_brute_force_finds(seed):
    problem = random_problem(seed, [2, 2])
    fastest = min(every_valid_time(problem))
    solution = IntegerProgram(problem).minimise_time().solve(60)
    assert problem.simulate(solution.counts).step_time == pytest.approx(fastest)
    assert solution.bound == pytest.approx(fastest)
    assert (
        IntegerProgram(problem).minimise_time(every_operation=False).solve(60).bound
        <= fastest + 1e-6
    )
    search = TabuSearch(problem, solver._start(problem))
    search.run(patience=2000, target=fastest)
    assert problem.simulate(search.counts()).step_time == pytest.approx(fastest)


@pytest.mark.parametrize("seed", range(16))
def test_no_plan_loses_a_layer_reorders_layers_or_exceeds_memory(seed):
    counts = [random.Random(seed + n).randint(1, 9) for n in range(seed % 3)] + [7]
    problem = random_problem(seed, counts)
    best, bound = balance(problem, time_limit=0.15)
    schedule, placed = problem.schedule, {}
    for stage in range(schedule.stages):
        for chunk, cell in enumerate(schedule.cells_of(stage)):
            placed[cell] = [
                name
                for name, kinds in best.assignment.items()
                for grid in kinds.values()
                for _ in range(grid[chunk][stage])
            ]
    in_order = [name for cell in sorted(placed) for name in placed[cell]]
    assert in_order == [f"kind{index}" for index, count in enumerate(counts) for _ in range(count)]
    assert all(placed[cell] for cell in range(1, schedule.cells - 1))
    spans = itertools.chain(*score(problem, best.assignment).simulation.timeline())
    assert max(span.memory for span in spans) <= problem.memory + 1e-6
    even = solver.score_even_split(problem).simulation.step_time
    assert bound <= best.simulation.step_time <= even


def test_the_search_alone_reaches_a_proven_optimum_of_a_larger_case():
    problem = random_problem(1, [5, 14])
    optimum = IntegerProgram(problem).minimise_time().solve(120).bound
    search = TabuSearch(problem, solver._start(problem))
    assert search.best[1] > optimum * 1.01
    search.run(patience=3000, target=optimum)
    assert search.best == (0, pytest.approx(optimum))


def test_the_written_program_has_the_same_optimum_in_a_fresh_solver(layer_file, tmp_path):
    import highspy

    problem = read_layers(layer_file, Schedule("1f1b", 3, 1, 6), 1000)
    best, bound = balance(problem, write_lp=tmp_path / "balance.lp")
    highs = highspy.Highs()
    highs.silent()
    highs.readModel(str(tmp_path / "balance.lp"))
    highs.run()
    assert highs.getObjectiveValue() == pytest.approx(best.simulation.step_time)
    assert bound == best.simulation.step_time


def test_an_infeasible_limit_names_the_least_that_works(layer_file):
    schedule = Schedule("1f1b", 3, 1, 6)
    # With everything recomputed, 2, 5 and 2 layers need 530, 550 and 610 MB.
    with pytest.raises(PlanError, match="needs 610 MB on its fullest stage, 110 MB more"):
        balance(read_layers(layer_file, schedule, 500))
    assert max(balance(read_layers(layer_file, schedule, 610)).best.simulation.peak_memory) == 610


def test_overrides_of_the_backward_time(layer_file):
    layer_file["layers_description"][1] |= {"recompute_time": 33, "select_rec_coef": 0.25}
    (layer,) = read_layers(layer_file, Schedule("1f1b", 2, 1, 2), 1).layers
    assert layer.options == {"NONE": (20, 80), "SLCT": (25, 50), "FULL": (33, 5)}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"time": -1}, r"layers_description\[1\]: time"),
        ({"time": float("nan")}, "time"),
        ({"type": "MIDDLE"}, "'HEAD', 'BODY' or 'TAIL'"),
        ({"nb_layer": 2.5}, "nb_layer"),
        ({"nb_layer": 0}, "no layer of type BODY"),
        ({"nb_layer": 1}, "cannot fill 4 stages"),
        ({"nb_layer": 10**9}, "more than the 4,096"),
        ({"memory_recompute": "little"}, "memory_recompute"),
        (dict.fromkeys(["memory_activation", "memory_select_rec", "memory_recompute"]), "needs"),
    ],
)
def test_bad_layers_are_named(layer_file, change, message):
    layer_file["layers_description"][1] |= change
    with pytest.raises(PlanError, match=message):
        read_layers(layer_file, Schedule("1f1b", 4, 1, 4), 1000)


def test_bad_files_and_limits_are_named(layer_file, stored):
    schedule, entries = Schedule("1f1b", 2, 1, 2), layer_file["layers_description"]
    for source, limit, message in [
        ({}, 1, "needs `layers_description`"),
        ({"layers_description": entries * 2}, 1, "two BODY layers named 'block'"),
        (stored("cut.json", '{"layers'), 1, "not valid JSON"),
        (stored("list.json", []), 1, "mapping"),
        ("absent.json", 1, "Cannot read absent.json"),
        (layer_file, 0, "positive number"),
    ]:
        with pytest.raises(PlanError, match=message):
            read_layers(source, schedule, limit)
    with pytest.raises(PlanError, match="time limit"):
        balance(read_layers(layer_file, schedule, 1), time_limit=0)


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ({"kind0": {"NONE": [[1, 1, 0]]}, "kind1": {"NONE": [[0, 0, 1]]}}, "1 of the 2 layers"),
        ({"kind0": {"NONE": [[1, 0, 1]]}, "kind1": {"NONE": [[0, 1, 1]]}}, "order"),
        ({"kind0": {"NONE": [[2, 0, 0]]}, "kind1": {"NONE": [[0, 0, 2]]}}, "holds no layer"),
        ({"kind0": {"COMM": [[2, 0, 0]]}}, "but not COMM"),
        ({"kind0": {"NONE": [[2, 0]]}}, "3 layer counts"),
        ({"kind0": {"NONE": [[3, -1, 0]]}}, "each from 0 to 2"),
        ({"kind0": {"FUL": []}}, "Did you mean 'FULL'"),
        ({"other": {}}, "Unknown layer"),
    ],
)
def test_a_users_invalid_plan_is_refused(assignment, message):
    with pytest.raises(PlanError, match=message):
        score(random_problem(0, [2, 2]), assignment)


def test_without_pulp_scoring_works_and_solving_names_the_package(monkeypatch, layer_file):
    monkeypatch.setitem(sys.modules, "pulp", None)
    problem = read_layers(layer_file, Schedule("1f1b", 3, 1, 6), 5000)
    assert score(problem, {"block": {"NONE": [[3, 3, 3]]}}).simulation.step_time == 1173
    with pytest.raises(PlanError, match=r"package pulp.*meshloom-planner\[solver\]"):
        balance(problem)
