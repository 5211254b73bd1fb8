"""Each check fails for a plugin with the mistake that it looks for, and says what is wrong."""

import re

import pytest

from meshloom.conformance import check_plugin, checks_for


def ranks(*case):
    return pytest.param(*case, marks=pytest.mark.distributed)


def slow(*case):
    return pytest.param(*case, marks=[pytest.mark.distributed, pytest.mark.exhaustive])


CASES = {
    "Sound": [
        ("MisnamedNorm", "declaration", "names final_norm, which the model lacks"),
        ("WrongVocabulary", "declaration", "300 tokens, not 257"),
        ("DriftingConfig", "declaration", "changes intermediate_size"),
        ("OwnAttention", "packing", "of packed examples"),
        ("SeesTheFuture", "packing", r": before tokens that changed by \S+$"),
        ("ForgetfulDecoder", "cached_decoding", "with a cache"),
        ("WrongBuffer", "meta_init", "buffers differ.*frequencies"),
        ("WrongDeviation", "meta_init", "starts embed_tokens.weight at 0 ± 0.0115"),
        ("WrongConstant", "meta_init", "norm.weight at 0 ± 0, and"),
        ("UntiedOnMeta", "meta_init", "other parameters on the meta device"),
        ("WrongBuffer", "first_step", "first loss is"),
        ("HiddenState", "recompute", "gradients differ"),
        ("FalseShortcut", "shortcuts", "gradients differ"),
        ("BlindTower", "images", "vision_model gets no gradient"),
        ("HiddenState", "resume", "after a resume differ"),
        ("NotItsLibrary", "export", r": by reference_logits\(\) by \S+$"),
        ("UnknownModelType", "export", "'other'"),
        ("BypassedLayer", "lora", "up_proj.*no gradient"),
        ("Hungry", "memory", "planner is off"),
        slow("BatchStatistics", "dp", "gradients differ"),
        ranks("SplitAsIfFused", "tp", "gradients differ"),
        slow("SkipsTheBlocks", "pp", "gradients differ"),
        slow("OwnPositions", "cp", "gradients differ"),
        slow("MiscountedExperts", "ep", "Rank . failed: ValueError|RuntimeError"),
        slow("BatchStatistics", "lora_dp", "gradients differ"),
        slow("SplitAsIfFused", "lora_tp", "gradients differ"),
    ],
    "SoundProduct": [
        ("WrongValue", "values", "output 0"),
        ("WrongInBfloat16", "values", "results in (b?float16|float32) differ"),
        ("NoSample", "values", "no samples"),
        ("UnknownDtype", "values", "dtypes holds fp32"),
        ("WrongGradient", "backward", "gradient of argument"),
        ("SpendsWhatItSaved", "backward", ": repeated gradient"),
        ("SpendsTheUpstream", "backward", ": repeated gradient"),
        ("WrongGradient", "gradcheck", "Jacobian mismatch"),
        ("Overwrites", "in_place", "overwrites argument 0"),
        ("NotMarkedDirty", "in_place", "mark_dirty"),
        ("UnmarkedOutput", "non_differentiable", "mark_non_differentiable"),
        ("MarkedOutput", "non_differentiable", "has no gradient"),
        ("DetachedBackward", "double_backward", "second gradient"),
        ("OnceDifferentiable", "double_backward", "undeclared results"),
        ("WrongTangent", "forward_mode", "tangent of output 0"),
        ("WrongUndeclaredTangent", "forward_mode", "undeclared results"),
        ("DetachedBackward", "forward_over_backward", "tangent of the gradient"),
        ("NoBatchRule", "vmap", "does not have vmap support"),
        ("WrongBatchRule", "vmap", "output 0"),
        ("IgnoresStrides", "non_contiguous", "output 0"),
        ("NeedsARow", "empty", "RuntimeError: max"),
        ("NoEmptySample", "empty", "draw.rows"),
        ("MixesDtypes", "autocast", "RuntimeError"),
        ("UnpacksTwice", "recompute", "CheckpointError"),
        ("WrongWhenCompiled", "compile", "differ"),
        slow("WrongGradient", "in_model", "gradients differ"),
        ranks("SumWithALocalGradient", "backward", "Rank 0: .*gradient of argument 0"),
        slow("SumWithALocalGradient", "gradcheck", "slope"),
        slow("SumWrongOnOneRank", "values", "Rank 1: .*output 0"),
        ranks("SumThatEndsItsRank", "values", "exited with status 3"),
    ],
    "SoundData": [
        ("ShiftedLabels", "examples", "shifted labels"),
        ("Lists", "examples", "numpy arrays"),
        ("ShortLabels", "examples", r"labels \(8,\)"),
        ("WrongDocuments", "examples", "has parts"),
        ("LargeIds", "examples", "largest_id"),
        ("NoLabels", "examples", "no label"),
        ("Cursor", "random_access", "differs from a read in order"),
        ("ConstantFingerprint", "fingerprint", "and not the fingerprint"),
        ranks("OrderByProcess", "same_on_every_rank", "Another process"),
        ("RelativePath", "anchored", "other examples"),
        ("TwoTokenizers", "tokenizer", "999"),
        ("Cursor", "training", "loss is|differ"),
    ],
    "causal_lm": [
        ("DetachedTerm", "gradient", "not the loss's"),
        ("MeanLoss", "micro_batches", "gradients differ"),
        ("MeanOverPairs", "micro_batches", "gradients differ"),
        slow("RecordsWithoutShare", "cp", "documents is"),
        slow("MeanLoss", "dp", "gradients differ"),
        slow("CountsTokens", "tp", "gradients differ"),
        slow("CountsTokens", "cp", "gradients differ"),
        slow("DividesByZero", "without_labels", "non-finite"),
    ],
    "cpu": [
        ("MemoryInGigabytes", "description", "should count bytes"),
        ranks("CurrentNotPeak", "device", "after a tensor of"),
        slow("AveragesForSums", "collectives", "all_reduce"),
        slow("RoundsItsProducts", "training", "gradients differ"),
        slow("RoundsItsProducts", "mixed_precision", "gradients differ"),
        slow("RoundsItsProducts", "sharded_training", "gradients differ"),
        slow("WrongPowers", "torch_functions", "NumpyCube: values"),
        slow("WrongPowers", "torch_functions_in_model", "NumpyCube: The gradients differ"),
    ],
    "SoundFormat": [
        ("ClaimsTooMuch", "claims", "It claims"),
        ("WritesHalfPrecision", "round_trip", "tensors differ"),
        ("ReadsFromTheStart", "partial_reads", "parts that were read differ"),
        ("IdentityOfThePath", "identity", "A copy"),
        ("ConstantIdentity", "identity", "Other weights"),
        ("RawErrors", "damaged_files", "JSONDecodeError"),
        ("Unpickles", "runs_no_code", "ran code from Unpickles"),
    ],
}


@pytest.mark.parametrize(("name", "check", "says"), [c for cases in CASES.values() for c in cases])
def test_it_fails(fault, name, check, says):
    options = {"functions": ["NumpyCube"]} if name == "WrongPowers" else {}
    assert re.search(says, fault(name, check, **options))


@pytest.mark.parametrize("sound", CASES)
def test_every_check_has_a_broken_plugin(broken, sound):
    covered = {getattr(case, "values", case)[1] for case in CASES[sound]}
    assert covered == {check.name for check in checks_for(sound)}


@pytest.mark.parametrize(
    "name", ["SoundFormat", ranks("SoundData"), *map(slow, ("Sound", "SoundProduct", "SoundSum"))]
)
def test_without_the_mistake_it_passes(broken, name):
    assert [outcome for outcome in check_plugin(name) if outcome.status == "failed"] == []


@pytest.mark.distributed
def test_the_layouts_after_one_that_crashes_are_still_checked(broken):
    dp, tp, pp = check_plugin("SplitTheWrongWay", only=["dp", "tp", "pp"])
    assert [dp.status, tp.status, pp.status] == ["passed", "failed", "passed"]
    assert re.match(r"Rank . failed: RuntimeError: mat1 and mat2.*\nTraceback", tp.detail)


def test_what_a_plugin_does_not_declare_is_skipped_with_the_reason(broken):
    memory, tp = check_plugin("NothingToSplit", only=["memory", "tp"])
    assert (tp.status, tp.detail) == ("skipped", "it declares no splits")
    assert memory.status == "passed"  # the planner needs no key of its config
    assert {outcome.status for outcome in check_plugin("Absent")} == {"skipped"}
