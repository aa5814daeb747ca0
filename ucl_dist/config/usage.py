"""Which keys a run has no use for. They are no part of its identity, and a user who sets one is told."""

from collections.abc import Collection

from ucl_dist.config.text import Tree

PROJECTOR = ("model.projector_hidden", "model.projector_dim")
PREDICTOR = (*PROJECTOR, "model.predictor_hidden")
# Keys that count only if a part of the run lists them in its `reads`.
READ_BY_PARTS = {
    **dict.fromkeys(PREDICTOR, "no method here has such a layer"),
    **dict.fromkeys(
        ("model.stem", "model.width", "model.blocks", "model.zero_residual", "model.norm", "model.activation"),
        "this backbone does not read it",
    ),
    **dict.fromkeys(("memory.momentum", "memory.views"), "this memory.policy does not read it"),
    "stream.sources": "no method here asks for an image's source",
    **dict.fromkeys(("data.root", "data.hold_out"), "this data.dataset does not read it"),
}
JITTER = ("views.brightness", "views.contrast", "views.saturation", "views.hue")
BLUR = ("views.blur_sigma", "views.blur_radius")
# What a method is taken to read if it does not say. It may make views of its own, or embed images as evaluation does.
ANYTHING = (*(key for key in READ_BY_PARTS if not key.startswith("data.")), *JITTER, *BLUR, "eval.crop")


def unused_keys(values: Tree, reads: Collection[str], joint: bool) -> dict[str, str]:
    """Return each unused key with the reason. `values` is a flat config, and `reads` what its parts declare."""
    draws_images = any(values.get(key) for key in ("data.per_class", "data.validation"))
    draws_images |= any(values.get(key) for key in ("eval.bank_per_class", "eval.test_per_class"))
    draws_images |= values["data.class_order"] == "seed" or "data.hold_out" in reads

    def some_view_has(chance: str) -> bool:
        return any(value for key, value in values.items() if key.startswith("views.") and key.endswith(f".{chance}"))

    updates = values["update.enabled"]
    of_steps = [key for key in values if key.startswith("optimizer.")] + ["update.passes", "model.trained_blocks"]
    rules = [
        (["data.guard", "update.steps", "update.passes"], not updates, "it is for update.enabled=true"),
        (of_steps, updates and not values["update.steps"], "with update.steps=0 nothing is trained"),
        (["stream.blur"], values["stream.order"] != "blurred", "stream.order is not blurred"),
        (["stream.short_share"], not values["stream.short_tasks"], "there are no stream.short_tasks"),
        (["stream.shuffle", "stream.blur"], joint, "joint training shuffles all images"),
        (JITTER, not some_view_has("jitter"), "views.jitter is 0"),
        (BLUR, not some_view_has("blur"), "views.blur is 0"),
        (["optimizer.eta"], values["optimizer.name"] != "lars", "it is for optimizer.name=lars"),
        (["optimizer.relative_lr"], values["optimizer.name"] != "adamw", "it is for optimizer.name=adamw"),
        (["memory.capacity", "memory.batch"], values["memory.policy"] == "none", "there is no memory"),
        (["data.split_seed"], not draws_images, "no images are drawn"),
        (["data.split_seed"], values["data.class_order"] == "per_seed", "each run's seed takes its place"),
    ]
    unused = {key: reason for keys, applies, reason in rules if applies for key in keys}
    return {key: reason for key, reason in {**READ_BY_PARTS, **unused}.items() if key not in reads}
