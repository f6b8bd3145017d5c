"""Run a peer with its default settings: peers.py PEER IN OUT. Each imports only what it needs, as that is timed too."""

import sys
from pathlib import Path

PEERS = ("onnxruntime", "ort-transformers", "onnxsim", "onnxslim", "onnxscript")


def optimize(peer: str, source: str, target: str) -> None:
    data = f"{Path(target).name}.data" if Path(f"{source}.data").exists() else None
    match peer:
        case "onnxruntime":
            import onnxruntime as ort

            options = ort.SessionOptions()
            options.optimized_model_filepath = target
            # The higher levels write operators that only onnxruntime has.
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
            if data:
                options.add_session_config_entry("session.optimized_model_external_initializers_file_name", data)
            ort.InferenceSession(source, options)
        case "ort-transformers":
            from onnxruntime.transformers.optimizer import optimize_model

            # Level 0 is its fusions alone. The next needs PyTorch, and adds what every session does anyway.
            optimize_model(source, opt_level=0).save_model_to_file(target, use_external_data_format=bool(data))
        case "onnxsim":
            import onnx
            import onnxsim

            simplified, _ = onnxsim.simplify(source)
            onnx.save(simplified, target, save_as_external_data=bool(data), location=data)
        case "onnxslim":
            import onnxslim

            onnxslim.slim(source, target, save_as_external_data=bool(data))
        case "onnxscript":
            from onnxscript import ir, optimizer

            ir.save(optimizer.optimize(ir.load(source)), target, external_data=data)
        case _:
            sys.exit(f"no such peer: {peer}; choose one of {', '.join(PEERS)}")


if __name__ == "__main__":
    optimize(*sys.argv[1:])
