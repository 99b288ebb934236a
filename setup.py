"""Builds the C++ extension. It uses no torch or Horovod header, so one wheel fits every torch."""

import os
from concurrent.futures import ThreadPoolExecutor
from glob import glob
from pathlib import Path

import nanobind
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

NANOBIND = Path(nanobind.include_dir()).parent
MOST_COMPILERS = 8  # compilers at once; a cluster's login nodes are shared


class BuildInParallel(build_ext):
    """Compiles an extension's files in parallel, which setuptools does not."""

    def build_extension(self, extension: Extension) -> None:
        compile_files = self.compiler.compile

        def compile_each(sources: list[str], **options: object) -> list[str]:
            with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), MOST_COMPILERS)) as pool:
                return list(pool.map(lambda path: compile_files([path], **options)[0], sources))

        self.compiler.compile = compile_each
        super().build_extension(extension)


class BuildWithSlurmScripts(build_py):
    """Copies slurm/ into the package, for `hvd-sparse slurm`."""

    def run(self) -> None:
        super().run()
        if not self.editable_mode:
            self.copy_tree("slurm", os.path.join(self.build_lib, "hvd_sparse", "cluster", "slurm"))


native = Extension(
    "hvd_sparse._native",
    sources=sorted(glob("csrc/*/*.cc")),
    depends=sorted(glob("csrc/*/*.h")),
    include_dirs=[
        "csrc",
        os.fspath(NANOBIND / "include"),
        os.fspath(NANOBIND / "src"),
        os.fspath(NANOBIND / "ext" / "robin_map" / "include"),
    ],
    extra_compile_args=[
        "-std=c++17",
        "-O3",
        "-g0",
        "-fvisibility=hidden",
        "-fno-strict-aliasing",  # nanobind asks for it
        "-ffp-contract=off",  # a fused multiply-add would round differently on some ranks
    ],
    # Never unload the library: Horovod may keep one of our fusion buffers until the process ends,
    # and then call its destructor.
    extra_link_args=["-Wl,-z,nodelete"],
    libraries=["dl"],
    language="c++",
)

setup(
    ext_modules=[native],
    cmdclass={"build_ext": BuildInParallel, "build_py": BuildWithSlurmScripts},
)
