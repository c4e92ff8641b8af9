"""The back end for a CPU: LLVM turns a kernel into machine code, which XLA calls on each device's own thread."""

import ctypes
import hashlib
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import jax
import llvmlite
import numpy as np
from jax import Array
from llvmlite import binding

from lattice_flows.device.remembering import remembered
from lattice_flows.kernels import llvm
from lattice_flows.kernels.backend import Backend, Blank
from lattice_flows.kernels.program import Kernel


@dataclass(frozen=True)
class Cpu(Backend):
    """A processor, as LLVM names it."""

    triple: str
    name: str
    features: str
    trusts_xla = False

    @classmethod
    @cache
    def here(cls) -> Cpu:
        return cls(binding.get_process_triple(), binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten())

    @property
    def is_tested(self) -> bool:
        return self.triple.startswith("x86_64") and "+avx2" in self.features.split(",")

    @property
    def _register_file(self) -> tuple[int, int]:
        """The number of vector registers, and of float32 numbers in each."""
        features = self.features.split(",")
        if not self.triple.startswith("x86"):
            return 32, 4
        return (32, 16) if "+avx512f" in features else (16, 8) if "+avx" in features else (16, 4)

    def lanes(self, batch: int) -> int:
        """A site's operations wait for each other. With two registers for each number, the other fills the gaps."""
        width = self._register_file[1]
        return 2 * width if -batch % (2 * width) < width else width

    def registers(self, lanes: int) -> int:
        count, width = self._register_file
        return count * width // lanes

    def sites_in_a_part(self, sites: int, batch: int) -> int:
        return sites

    def run(self, kernel: Kernel, lanes: int, steps: Sequence[int], arrays: list[Any]) -> list[Array]:
        """Each block of fields lies together in memory, and so in the cache. XLA cancels the moves between kernels."""

        def in_blocks(array: Any) -> Any:
            if isinstance(array, Blank):
                return Blank((array.shape[1] // lanes, array.shape[0], lanes), array.dtype)
            return array.reshape(len(array), -1, lanes).swapaxes(0, 1) if array.ndim > 1 else array

        arrays, given = list(map(in_blocks, arrays)), sum(not operand.is_changed for operand in kernel.operands)
        begun = [k for k, array in enumerate(arrays[given:]) if not isinstance(array, Blank)]
        call = jax.ffi.ffi_call(
            _registered(self, kernel, lanes),
            [Blank(array.shape, array.dtype) for array in arrays[given:]],
            input_output_aliases={1 + given + place: k for place, k in enumerate(begun)},
        )
        results = call(np.empty((sum(steps), 0), np.int8), *(a for a in arrays if not isinstance(a, Blank)))
        return [array.swapaxes(0, 1).reshape(array.shape[1], -1) if array.ndim > 1 else array for array in results]

    def machine_code(self, text: str) -> bytes:
        """Compile LLVM's text into an object file. The program is in its best order already, and needs no passes."""
        _start_llvm()
        target = binding.Target.from_triple(self.triple)
        machine = target.create_target_machine(self.name, self.features, opt=2, reloc="pic", codemodel="small")
        module = binding.parse_assembly(text)
        module.triple, module.data_layout = self.triple, str(machine.target_data)
        module.verify()
        return machine.emit_object(module)


_LOADED: dict[str, Any] = {}  # XLA may call them for as long as the process lives
_LOADING = threading.Lock()


@lru_cache(maxsize=256)
def _registered(cpu: Cpu, kernel: Kernel, lanes: int) -> str:
    """Return the name by which XLA knows the kernel. It stands for all that the machine code depends on."""
    # Without AVX-512, mending an estimate of 1/√x at 0 and ∞ costs more than the estimate saves.
    text = llvm.text_of(kernel, lanes, estimates_roots="+avx512f" in cpu.features.split(","))
    name = "kernel_" + hashlib.sha256(f"{cpu}{llvmlite.__version__}{text}".encode()).hexdigest()[:32]
    with _LOADING:
        if name not in _LOADED:
            code = remembered(name, lambda: cpu.machine_code(text))
            library = binding.JITLibraryBuilder().add_object_img(code).add_current_process().export_symbol(llvm.ENTRY)
            _LOADED[name] = library.link(_linker(), name)
            handler = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(_LOADED[name][llvm.ENTRY])
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")
    return name


@cache
def _start_llvm() -> None:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()


@cache
def _linker() -> Any:
    """LLVM's older linker may put code and its constants further apart than the code can reach."""
    _start_llvm()
    return binding.create_lljit_compiler(use_jit_link=True)
