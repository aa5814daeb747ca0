"""An encoder's backbone as one ONNX file with a free batch dimension."""

import copy
import logging
import warnings
from typing import Any

import torch

from ucl_dist.runtime.errors import RunError, need
from ucl_dist.workflows.encoder import Encoder

log = logging.getLogger(__name__)

OPSET = 18  # the oldest that PyTorch's exporter writes
TOLERANCE = 1e-3  # of the features' largest value


def check_installed() -> None:
    for module in ("onnxscript", "onnxruntime"):
        need(module, extra="onnx")


def as_onnx(encoder: Encoder) -> bytes:
    """Convert the way from preprocessed `pixels` to `features`, and check it at other batch sizes than the trace's."""
    import onnxruntime

    size = encoder.description.preprocessing.size
    network = copy.deepcopy(encoder.backbone).float().eval()
    pixels = torch.randn(5, 3, size, size, generator=torch.Generator().manual_seed(0))
    try:
        with warnings.catch_warnings(action="ignore"):
            names = {"input_names": ["pixels"], "output_names": ["features"], "opset_version": OPSET}
            shapes = ({0: torch.export.Dim("batch")},)
            program = torch.onnx.export(network, (pixels[:2],), dynamic_shapes=shapes, verbose=False, **names)  # type: ignore[arg-type]
        assert program is not None
        model = program.model_proto
        _remove_notes(model)
        model.metadata_props.add(key="checksum", value=encoder.checksum)
        model.metadata_props.add(key="preprocessing", value=encoder.description.preprocessing.model_dump_json())
        content = model.SerializeToString()
        session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
        outputs = [session.run(None, {"pixels": batch.numpy()})[0] for batch in pixels.split([1, 4])]
    except Exception as error:  # the exporter and the runtime fail in many ways
        raise RunError(f"This backbone does not convert to ONNX: {str(error).strip().splitlines()[0]}") from error
    with torch.no_grad():
        expected = network(pixels)
    difference = (torch.cat([*map(torch.from_numpy, outputs)]) - expected).abs().max() / expected.abs().max()
    if not difference <= TOLERANCE:
        raise RunError(f"onnxruntime's features differ from PyTorch's by {difference:.1e} of the largest.")
    log.info("onnxruntime agrees with PyTorch to %.0e of the largest feature.", difference)
    return content


def _remove_notes(part: Any) -> None:
    """Remove the exporter's notes from a part of a model and from all within it. They name local source files."""
    for field, value in part.ListFields():
        if field.name in ("metadata_props", "doc_string"):
            part.ClearField(field.name)
        elif field.message_type:
            for inner in [value] if hasattr(value, "ListFields") else value:
                _remove_notes(inner)
