"""The runs that a profile asks for."""

from dataclasses import dataclass

from segbench_lib.params import Params
from segbench_lib.pipeline.discovery import Findings
from segbench_lib.records import run_name
from segbench_lib.units import plural


@dataclass(frozen=True)
class Planned:
    device: str
    recipe: str
    seed: int
    cards: int
    model: str | None  # where the profile compares several

    @property
    def name(self) -> str:
        return run_name(self.device, self.recipe, self.seed, self.cards, self.model)


def plan(params: Params, devices: Findings) -> list[Planned]:
    """Seed by seed, so that a machine's drift falls on all devices alike."""
    return [
        Planned(device, recipe, seed, cards, model if params.compare_models else None)
        for seed in params.seeds
        for model in params.models
        for device in devices
        for cards in params.cards
        for recipe in params.recipes
    ]


def describe(params: Params, devices: Findings, is_screening: bool = False) -> str:
    named = [f"{name} ({found['hardware']})" if found.get("hardware") else name for name, found in devices.items()]
    size = f"width {params.width}" if params.width else "published size"
    models = ", ".join(params.models if ":" in params.model else [*params.models, size])
    if is_screening:
        return (
            f"Screening profile '{params.name}' for at most {params.screen.minutes:g} min\n"
            f"  devices  {', '.join(named)}\n"
            f"  recipes  {', '.join(params.recipes)}\n"
            f"  model    {models}; batches of {params.batch_size} generated crops, "
            f"{params.crop_height}x{params.crop_width}"
        )
    lines = [
        f"Plan for profile '{params.name}': {plural(len(plan(params, devices)), 'run')}",
        f"  devices  {', '.join(named)}"
        + (f"; cards {', '.join(map(str, params.cards))}" if params.cards != [1] else ""),
        f"  recipes  {', '.join(params.recipes)}; seeds {', '.join(map(str, params.seeds))}",
        f"  data     {params.data or 'generated street scenes'}",
        f"  model    {models}; {plural(params.epochs, 'epoch')} at batch {params.batch_size}",
    ]
    return "\n".join(lines)
