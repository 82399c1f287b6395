"""ONNX Runtime's `com.microsoft.QMoE` operator."""

try:
    import onnx  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("onnx is not installed; the onnx extra of jmoe has it") from error
