"""Classic TensorRT cannot run without a GPU. This stand-in computes with ONNX Runtime instead.

Its classes have the real ones' names, and it notes each name that is used on them.
"""

import ctypes
import json
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime

USED = set()
BUILDS = []
# Maps the name of a constructor or method to the errors that it logs before it fails.
FAILURES = {}
ELEMENTS = {"tensor(float)": ("FLOAT", np.float32), "tensor(float16)": ("HALF", np.float16)}


class Noted:
    """Private names are the stand-in's own."""

    def __getattribute__(self, name):
        if not name.startswith("_"):
            USED.add(f"{type(self).__name__}.{name}".removeprefix("Module."))
        return super().__getattribute__(name)

    def __setattr__(self, name, value):
        super().__setattr__(name, value)
        getattr(self, name)


def log_failure(name, logger):
    """Return whether the call `name` must fail, after logging its errors."""
    for message in FAILURES.get(name, ()):
        logger.log(Module.ILogger.Severity.ERROR, message)
    return name in FAILURES


class LoggerOwner(Noted):
    """The bindings construct these through a factory, which raises when CUDA is unusable."""

    def __init__(self, logger):
        if log_failure(type(self).__name__, logger):
            raise TypeError("pybind11::init(): factory function returned nullptr")
        self._logger = logger


class Member(int):
    name = ""


def enum(title, *names):
    members = {name: Member(i) for i, name in enumerate(names)}
    for name, member in members.items():
        member.name = name
    return type(title, (Noted,), members)()


class ITensor(Noted):
    name, shape = "", ()

    def __init__(self, port):
        shape = tuple(d.dim_value or -1 for d in port.type.tensor_type.shape.dim)
        self.name, self.shape = port.name, shape


class INetworkDefinition(Noted):
    def __init__(self, flags):
        self._typed = bool(flags)

    def get_input(self, i):
        return self._inputs[i]


class OnnxParser(Noted):
    num_errors = 1

    def __init__(self, network, logger):
        self._network = network

    def parse_from_file(self, path):
        try:
            self._network._model = onnx.load(path)
        except OSError:
            return False
        self._network._inputs = [*map(ITensor, self._network._model.graph.input)]
        return True

    def get_error(self, i):
        return "no such file"


class IOptimizationProfile(Noted):
    def set_shape(self, name, low, best, high):
        self._bounds = [low, best, high]


class ITimingCache(Noted):
    def __init__(self, saved):
        self._saved = saved

    def serialize(self):
        return self._saved + b"+"


class IBuilderConfig(Noted):
    def __init__(self):
        self._flags, self._profiles = {"TF32"}, []

    def set_flag(self, flag):
        self._flags.add(flag.name)

    def clear_flag(self, flag):
        self._flags.discard(flag.name)

    def add_optimization_profile(self, profile):
        self._profiles.append(profile._bounds)

    def create_timing_cache(self, saved):
        return ITimingCache(saved)

    def set_timing_cache(self, cache, ignore_mismatch):
        self._timings = cache._saved
        return True


class Builder(LoggerOwner):
    def create_network(self, flags):
        return INetworkDefinition(flags)

    def create_builder_config(self):
        return IBuilderConfig()

    def create_optimization_profile(self):
        return IOptimizationProfile()

    def build_serialized_network(self, network, config):
        if log_failure("build_serialized_network", self._logger):
            return None
        BUILDS.append(
            SimpleNamespace(typed=network._typed, flags=config._flags, timings=config._timings)
        )
        profiles = config._profiles or [[network.get_input(0).shape] * 3]
        return json.dumps([profiles, network._model.SerializeToString().hex()]).encode()


class Runtime(LoggerOwner):
    def deserialize_cuda_engine(self, plan):
        if log_failure("deserialize_cuda_engine", self._logger):
            return None
        try:
            return ICudaEngine(self._logger, *json.loads(plan))
        except ValueError:
            self._logger.log(Module.ILogger.Severity.ERROR, "the plan ends too soon")
            return None


class ICudaEngine(Noted):
    num_io_tensors, device_memory_size_v2 = 0, 256

    def __init__(self, logger, profiles, model):
        self._logger = logger
        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        self._session = onnxruntime.InferenceSession(bytes.fromhex(model), options)
        ports = {"y": self._session.get_outputs(), "z": self._session.get_inputs()}
        self._ports = {f"{k}{i}": port for k in ports for i, port in enumerate(ports[k])}
        self._profiles, self.num_optimization_profiles = profiles, len(profiles)
        self.num_io_tensors = len(self._ports)

    def get_tensor_name(self, i):
        return list(self._ports)[i]

    def get_tensor_mode(self, name):
        return Module.TensorIOMode.INPUT if name.startswith("z") else None

    def get_tensor_dtype(self, name):
        return getattr(Module.DataType, ELEMENTS[self._ports[name].type][0])

    def get_tensor_format(self, name):
        return Module.TensorFormat.LINEAR

    def get_tensor_shape(self, name):
        return [size if isinstance(size, int) else -1 for size in self._ports[name].shape]

    def get_tensor_profile_shape(self, name, profile):
        return self._profiles[profile]

    def create_execution_context(self, strategy):
        if log_failure("create_execution_context", self._logger):
            return None
        return IExecutionContext(self)

    def create_engine_inspector(self):
        return EngineInspector()


class EngineInspector(Noted):
    def get_engine_information(self, form):
        return json.dumps({"Layers": [{"Inputs": [{"Format/Datatype": "Row major linear FP16"}]}]})


class IExecutionContext(Noted):
    def __init__(self, engine):
        self._engine, self._addresses, self._inputs = engine, {}, {}

    def set_optimization_profile_async(self, profile, stream):
        self._bounds = self._engine._profiles[profile]
        return True

    def set_input_shape(self, name, shape):
        self._inputs[name] = np.zeros(shape, ELEMENTS[self._engine._ports[name].type][1])
        low, _, high = self._bounds
        return name != "z0" or all(a <= n <= b for a, n, b in zip(low, shape, high, strict=True))

    def set_device_memory(self, address, size):
        pass

    def get_tensor_shape(self, name):
        return self._compute()[name].shape

    def set_tensor_address(self, name, address):
        self._addresses[name] = address
        return True

    def execute_async_v3(self, stream):
        for name, x in self._inputs.items():
            ctypes.memmove(x.ctypes.data, self._addresses[name], x.nbytes)
        for name, y in self._compute().items():
            ctypes.memmove(self._addresses[name], y.ctypes.data, y.nbytes)
        return True

    def _compute(self):
        feeds = {self._engine._ports[name].name: x for name, x in self._inputs.items()}
        return {f"y{i}": y for i, y in enumerate(self._engine._session.run(None, feeds))}


class Module(Noted):
    Builder, OnnxParser, Runtime = Builder, OnnxParser, Runtime
    ILogger = type("ILogger", (), {"Severity": enum("ILogger.Severity", "ERROR", "WARNING")})
    BuilderFlag = enum("BuilderFlag", "TF32", "FP16", "BF16", "FP8", "INT8")
    DataType = enum("DataType", "FLOAT", "HALF")
    ExecutionContextAllocationStrategy = enum("ExecutionContextAllocationStrategy", "USER_MANAGED")
    LayerInformationFormat = enum("LayerInformationFormat", "JSON")
    NetworkDefinitionCreationFlag = enum("NetworkDefinitionCreationFlag", "STRONGLY_TYPED")
    ProfilingVerbosity = enum("ProfilingVerbosity", "DETAILED")
    TensorFormat = enum("TensorFormat", "LINEAR")
    TensorIOMode = enum("TensorIOMode", "INPUT")

    def __init__(self, version):
        self.__name__, self.__version__ = "tensorrt", version
        self.__spec__ = ModuleSpec("tensorrt", None)
