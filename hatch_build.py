"""Adds the native CPU library to a wheel or a checkout, or else the reason why there is none."""

import importlib.metadata
import json
import runpy
import shutil
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

#: jmoe/backends/cpu/library.py reads these.
FOLDER = "jmoe/backends/cpu"
LIBRARY = "libkernels.so"
RECORD = "build.json"


class NativeLibrary(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._folder = tempfile.TemporaryDirectory()
        folder = Path(self._folder.name)
        record = self._compile(folder / LIBRARY)
        (folder / RECORD).write_text(json.dumps(record), encoding="utf-8")
        if version == "editable":
            for name in (LIBRARY, RECORD):  # Never written in place: a process may have it mapped.
                Path(self.root, FOLDER, name).unlink(missing_ok=True)
            for path in folder.iterdir():
                shutil.copy(path, Path(self.root, FOLDER))
            return
        build_data["force_include"] |= {str(p): f"{FOLDER}/{p.name}" for p in folder.iterdir()}
        if "failure" not in record:
            # It is loaded with ctypes, so one build serves every Python.
            system = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            build_data.update(pure_python=False, tag=f"py3-none-{system}")

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._folder.cleanup()

    def _compile(self, library: Path) -> dict[str, str]:
        sources = Path(self.root, "cpu_kernels")
        kernels = runpy.run_path(str(sources / "build.py"))
        try:
            jaxlib = importlib.metadata.distribution("jaxlib")
            flags = ["-shared", "-isystem", str(jaxlib.locate_file("jaxlib/include"))]
            kernels["build"](sources / "ffi.cc", library, flags)
        except (kernels["BuildError"], importlib.metadata.PackageNotFoundError) as error:
            self.app.display_warning(f"native-cpu was not built, so CPUs will use xla: {error}")
            return {"failure": str(error)}
        return {"jaxlib": jaxlib.version}
