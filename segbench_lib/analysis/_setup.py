"""What was run: the workflow, the configuration, and what each recipe did on each device."""

from segbench_lib._errors import some
from segbench_lib._units import number, plural
from segbench_lib.analysis import _plots
from segbench_lib.analysis._evidence import Evidence, Experiment
from segbench_lib.analysis._html import Entry, Html, bullets, heading, join, listing, paragraph, table
from segbench_lib.records._result import Recipe

_CHANGES = {
    "channels_last": "channels last",
    "kernel_search": "kernel search",
    "fused_optimizer": "fused optimiser",
    "step_marks": "step marks",
    "graphs": "device graphs for inference",
    "skip_bias": "no bias before batch norm",
    "pad_channels": "padded channels",
    "fold_norm": "folded batch norm",
    "fuse_relu": "fused ReLU",
    "static_shapes": "one batch shape",
}
_SCHEDULES = {
    "plateau": "halved after 3 epochs without a lower validation loss",
    "cosine": "cosine decay",
    "constant": "constant",
}


@_plots.styled
def setup(evidence: Evidence) -> Html:
    """The workflow, the configuration, the data, and each device's loader and recipe."""
    if not evidence.experiments:
        return Html()
    loaders: list[list[Entry]] = []
    recipes: list[list[Entry]] = []
    candidates: list[list[Entry]] = []
    for series in evidence.series:
        recipe, switches = series.first.recipe, series.first.environment.switches
        source = (
            "DataLoader"
            if recipe.feed == "loader"
            else "memory-mapped store"
            if series.first.environment.kind == "cpu"
            else "resident on the card"
        )
        last = "dropped; evaluation padded" if recipe.static_shapes else "kept"
        loaders.append([series.label, source, recipe.workers, "yes" if recipe.pin_memory else "no", last])
        switch = switches.get("tf32_convolutions", "none")
        tf32 = switch if isinstance(switch, str) else "on" if switch else "off"
        used = dict.fromkeys(describe_recipe(run.result.recipe) for run in series.runs)
        precisions = " or ".join(dict.fromkeys(run.result.recipe.precision for run in series.runs))
        recipes.append([series.label, precisions, tf32, " / ".join(used), len(series.first.candidates)])
        for candidate in series.first.candidates:
            outcome = candidate.problem or ("chosen" if candidate.recipe.label == recipe.label else "not faster")
            candidates.append(
                [series.label, candidate.recipe.label, candidate.step_ms, candidate.inference_ms, outcome]
            )
    return join(
        heading("What was run"),
        _workflow(evidence.experiments[0]),
        [_configuration(experiment) for experiment in evidence.experiments],
        table(
            "loaders",
            "Loader settings for each device.",
            ["Run", "Batches come from", "Workers", "Pinned memory", "Short last batch"],
            loaders,
        ),
        paragraph(
            "The reference recipe is the study's arithmetic on every device. The tuned recipe is the fastest way tried "
            "for that device to train the same network. Devices are ranked only within a recipe, and the next table "
            "shows how much tuning each one got."
        ),
        table(
            "recipes",
            "What each recipe did on each device.",
            ["Run", "Precision", "TF32 convolutions", "In effect", "Candidates timed"],
            recipes,
        ),
        table(
            "candidates",
            "Settings that the tuned recipe timed on the device before training.",
            ["Run", "Candidate", "Step (ms)", "Inference batch (ms)", "Outcome"],
            candidates,
        ),
    )


def describe_recipe(recipe: Recipe) -> str:
    changes = [text for name, text in _CHANGES.items() if getattr(recipe, name)]
    return ", ".join([f"compiled ({recipe.compiler})" if recipe.compiler else "not compiled", *changes])


def _workflow(experiment: Experiment) -> Html:
    first, samples = experiment.first, experiment.first.data.samples
    boxes = {
        "Data": (0.1, 0.5, f"{first.data.frames:,} frames, decoded once\n{len(first.data.classes)} classes"),
        "Split": (0.3, 0.5, "\n".join(f"{samples[name]:,} {name} crops" for name in ("train", "val", "test"))),
        "Train": (
            0.5,
            0.5,
            f"{some(dict.fromkeys(s.device for s in experiment.series), 3)}\n{plural(len(experiment.runs), 'run')}",
        ),
        "Measure": (0.7, 0.5, "quality, time,\nmemory, energy,\nparity"),
        "Report": (0.9, 0.5, "checks,\nintervals,\nverdict"),
    }
    arrows = [(start, end, "", 0.0) for start, end in zip(boxes, list(boxes)[1:], strict=False)]
    caption = (
        f"{experiment.prefix}The workflow. For one seed and recipe, every device starts from the same weights and sees"
        " the same batches."
    )
    return _plots.diagram("workflow", caption, boxes, arrows, 1.15)


def _configuration(experiment: Experiment) -> Html:
    first = experiment.first
    data, model, params = first.data, first.model, first.params
    leakage, labelled = data.leakage, sum(info.pixels for info in data.classes)
    origin = {"generated": "not real", "files": "the user's files", "kaggle": "from Kaggle"}[data.origin]
    pixels = "an unknown share" if leakage.test_pixels_in_train is None else f"{leakage.test_pixels_in_train:.1%}"
    work = (
        f"{number(model.forward_flops / 1e9)} GFLOP forward, {number(model.train_flops / 1e9)} with backward"
        if model.forward_flops and model.train_flops
        else "not counted"
    )
    extras = [f"{key.replace('_', ' ')} {params[key]}" for key in ("weight_decay", "warmup_epochs") if params.get(key)]
    rows = {
        "Data": f"{data.name} ({origin}); {data.frames:,} frames; fingerprint {data.fingerprint}",
        "Classes": (
            f"{len(data.classes)}; {data.ignored_pixels / max(1, labelled + data.ignored_pixels):.2%} of pixels"
            f" ignored, {data.unknown_pixels:,} of them for an unknown value"
        ),
        "Crops": (
            f"{data.crop_height} high, {data.crop_width} wide; "
            + " / ".join(f"{count:,} {name}" for name, count in data.samples.items())
        ),
        "Split": "as given with the data" if data.split == "given" else f"by {data.split}",
        "Leakage": (
            f"{pixels} of test pixels are in training crops; {leakage.test_frames_near_train:.0%} of test frames have a"
            " near-duplicate there"
        ),
        "Model": f"{model.name}, {model.parameters:,} parameters",
        "Work a sample": work,
        "Training": (
            f"{plural(len(first.history), 'epoch')}, batch {first.timing.batch_size}, cross-entropy; tested at the best"
            " validation mIoU"
        ),
        "Optimiser": ", ".join([f"{params.get('optimizer')}, momentum {params.get('momentum')}", *extras]),
        "Learning rate": (
            f"{params.get('learning_rate')}, {_SCHEDULES.get(str(params.get('schedule')), params.get('schedule'))}"
        ),
        "Seeds": listing(sorted({run.result.run.seed for run in experiment.runs})),
        "Target": (
            f"validation mIoU {experiment.target_miou:.3f}, {experiment.target_rule}"
            if experiment.target_miou is not None
            else "none: no reference run to derive it from (setting: target_miou)"
        ),
    }
    notes = bullets(data.notes) if data.origin != "generated" else None
    return join(
        table("configuration", f"{experiment.prefix}Configuration.", ["Setting", "Value"], rows.items()),
        notes and join(paragraph("How the data was read:"), notes),
    )
