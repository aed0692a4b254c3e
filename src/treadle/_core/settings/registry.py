"""Every option, declared once. `wp.config`, validation, rebuilding and docs/settings.md all come from this table."""

from collections.abc import Mapping

from treadle._core.settings.option import (
    ATTRIBUTES,
    BOOLEAN,
    BUILD_OPTIONS,
    IDENTIFIER,
    LAUNCH_BOUNDS,
    LOG_INFO,
    MAPPING,
    MODULE_OR_NAME,
    PATH,
    TEXT,
    DeterministicMode,
    LaunchArrayAccessMode,
    Option,
    Status,
    Values,
    integer,
    member_of,
    one_of,
    or_none,
    suggestion,
)
from treadle._version import VERSION

GLOBAL, MODULE, KERNEL, FUNCTION = ("global",), ("module",), ("kernel",), ("function",)
CPU, CUDA = ("cpu",), ("cuda",)
HONOURED, NO_MEANING, REFUSED = Status.HONOURED, Status.NO_MEANING, Status.REFUSED
SWITCH_OR_PRINT = Values('True, False or "print"', lambda value: True, lambda value: value in (True, False, "print"))

# fmt: off
_TABLE = (
    # Code for both back ends
    Option("mode", one_of("release", "debug"), "release", GLOBAL + MODULE, HONOURED,
           '"debug" compiles CUDA code for a debugger, with index checks. The CPU checks in both modes.', CUDA),
    Option("check_bounds", BOOLEAN, None, GLOBAL + MODULE, HONOURED,
           "Check array indices. A bad access is skipped and IndexError is raised. None: on for the CPU, and on CUDA "
           "in debug mode.", CPU + CUDA),
    Option("check_pivots", BOOLEAN, None, GLOBAL + MODULE, HONOURED,
           "`tile_cholesky` raises ValueError for a matrix that is not positive definite. Otherwise it gives NaNs. "
           "None: on, unless `import warp` gives Treadle, since Warp's libraries look for those NaNs.", CPU + CUDA),
    Option("optimization_level", integer(0, 3), None, GLOBAL + MODULE, HONOURED,
           "How hard the compiler optimises. None: Treadle's choice.", CPU + CUDA),
    Option("max_unroll", integer(0), 16, GLOBAL + MODULE, HONOURED,
           "Loops over a constant range of at most this length are unrolled.", CPU + CUDA, shows_global=True),
    Option("fuse_fp", BOOLEAN, True, MODULE, HONOURED,
           "Allow a multiplication and an addition to be fused, with one rounding.", CPU + CUDA),
    Option("deterministic", member_of(DeterministicMode), DeterministicMode.NOT_GUARANTEED, GLOBAL + MODULE, HONOURED,
           "Other than NOT_GUARANTEED: atomics give the same bits on every run, on any number of cores and on CUDA.",
           CPU + CUDA, shows_global=True),
    Option("deterministic_max_records", integer(0), 0, GLOBAL + MODULE, HONOURED,
           "With `deterministic`: the most times that one thread repeats an atomic in a loop.", CUDA,
           shows_global=True),
    Option("verify_fp", BOOLEAN, False, GLOBAL, HONOURED,
           "Print the first operation of each kernel that makes a NaN or an infinity.", CPU + CUDA),
    Option("check_finite", BOOLEAN, False, GLOBAL, HONOURED,
           "As `verify_fp`, but raise FloatingPointError."),
    Option("block_dim", integer(1, 1024), 256, MODULE, HONOURED,
           "Threads in a block, for a launch that gives no `block_dim`. On the CPU it needs `enable_cpu_blocks`.",
           CPU + CUDA),
    Option("extra_build_options", BUILD_OPTIONS, None, MODULE, HONOURED,
           "Include folders and a preamble for the compiler of C++ snippets.", CPU + CUDA),
    Option("enable_backward", BOOLEAN, True, GLOBAL + MODULE + KERNEL, HONOURED,
           "Allow a backward pass. It is compiled only when a gradient is first asked for.", CPU + CUDA,
           shows_global=True),
    Option("compile_time_trace", BOOLEAN, False, GLOBAL + MODULE, HONOURED,
           "Write a Chrome trace of each build to the kernel cache's `traces` folder.", CPU + CUDA, shows_global=True),
    Option("skip_passes", TEXT, None, GLOBAL + MODULE, HONOURED,
           "Optimisations to leave out, to find one that is at fault: names from `wp.inspect(kernel, 'passes')`, "
           "with commas between.", CPU + CUDA),
    # The CPU
    Option("cpu_vectorize", BOOLEAN, True, GLOBAL + MODULE, HONOURED,
           "Run several threads of a kernel in each SIMD instruction.", CPU),
    Option("cpu_threads", integer(1), None, GLOBAL + MODULE, HONOURED,
           "The most cores that a launch uses. None: all that this process may use.", CPU),
    Option("check_races", SWITCH_OR_PRINT, False, GLOBAL + MODULE, HONOURED,
           'Look for data races, and raise RuntimeError for the first. "print" shows each once, and carries on.', CPU),
    Option("enable_cpu_blocks", BOOLEAN, False, GLOBAL, HONOURED,
           "Honour `block_dim` on the CPU. Otherwise a block there has one thread."),
    Option("cpu_compiler_flags", TEXT, None, GLOBAL + MODULE, HONOURED,
           "Flags for the compiler of C++ snippets. Other kernels do not pass through one.", CPU),
    # CUDA
    Option("fast_math", BOOLEAN, False, MODULE, HONOURED,
           "Compile CUDA code with `--use_fast_math`: faster and less exact.", CUDA),
    Option("lineinfo", BOOLEAN, False, GLOBAL + MODULE, HONOURED,
           "Keep line numbers in CUDA code, for profilers.", CUDA, shows_global=True),
    Option("line_directives", BOOLEAN, True, GLOBAL, HONOURED,
           "Those line numbers are of the Python source, not of the generated C++.", CUDA),
    Option("cuda_output", one_of("ptx", "cubin"), None, GLOBAL + MODULE, HONOURED,
           "The form in which code is given to the driver. None: Treadle's choice.", CUDA),
    Option("ptx_target_arch", integer(1), None, GLOBAL, HONOURED,
           "The architecture of PTX output, such as 80. None: the device's.", CUDA),
    Option("cuda_arch_suffix", one_of("a", "f"), None, GLOBAL, HONOURED,
           'Use the features of one architecture ("a") or family ("f").', CUDA),
    Option("llvm_cuda", BOOLEAN, False, GLOBAL, HONOURED,
           "Ignore `cuda_max_registers` and `enable_cuda_smem_spilling`, as Warp does. NVRTC still compiles.", CUDA),
    Option("strip_hash", BOOLEAN, False, MODULE, HONOURED,
           "Name modules and entry points without a hash of their contents.", CUDA),
    Option("enable_mathdx_gemm", BOOLEAN, True, GLOBAL + MODULE, HONOURED,
           "Use libmathdx, if it is installed, for tile products.", CUDA),
    Option("enable_mathdx_solver", BOOLEAN, True, GLOBAL + MODULE, HONOURED,
           "Use libmathdx, if it is installed, for tile solvers.", CUDA),
    Option("default_grid_stride", BOOLEAN, True, GLOBAL + MODULE, HONOURED,
           "The value of `grid_stride` for kernels that give none."),
    Option("grid_stride", BOOLEAN, None, KERNEL, HONOURED,
           "Each CUDA thread loops over the launch, so that `max_blocks` can limit the grid.", CUDA),
    Option("launch_bounds", LAUNCH_BOUNDS, None, KERNEL, HONOURED,
           "`__launch_bounds__`: most threads in a block, and fewest blocks on a multiprocessor.", CUDA),
    Option("cuda_max_registers", integer(1), None, KERNEL, HONOURED,
           "`__maxnreg__`: most registers for a thread. Not together with `launch_bounds`.", CUDA),
    Option("enable_cuda_smem_spilling", BOOLEAN, None, KERNEL, HONOURED,
           "Spill registers to shared memory, in entry points that use no dynamic shared memory.", CUDA),
    Option("cluster_dim", integer(1, 16), 1, MODULE + KERNEL, HONOURED,
           "Blocks in a cluster. Ignored on the CPU and below compute capability 9.0.", CUDA),
    Option("entry_point_abi", one_of("warp", "external_constant_params"), "warp", KERNEL, HONOURED,
           '"external_constant_params" reads one struct from the constant `params`. It needs '
           "`enable_backward=False`, and `wp.launch` cannot run it.", CUDA),
    Option("attributes", ATTRIBUTES, None, KERNEL, HONOURED,
           "Attributes of the CUDA entry point.", CUDA),
    Option("verify_cuda", BOOLEAN, False, GLOBAL, HONOURED,
           "Wait for each CUDA launch, so that its errors are raised where it was made."),
    Option("enable_mempools_at_init", BOOLEAN, True, GLOBAL, HONOURED,
           "Allocate from CUDA memory pools. Read once, when the devices are found."),
    # The host
    Option("cache_kernels", BOOLEAN, True, GLOBAL, HONOURED,
           "Keep compiled kernels on disk between runs."),
    Option("kernel_cache_dir", PATH, None, GLOBAL, HONOURED,
           "Where compiled kernels are kept. None: TREADLE_CACHE_PATH, or else the user's cache folder."),
    Option("print_launches", BOOLEAN, False, GLOBAL, HONOURED,
           "Print the kernel, size and arguments of every launch."),
    Option("track_memory", BOOLEAN, False, GLOBAL, HONOURED,
           "Record the allocations of arrays, for `wp.print_memory_report`."),
    Option("log_level", integer(0), LOG_INFO, GLOBAL, HONOURED,
           "LOG_DEBUG reports each kernel that is built. Above LOG_WARNING, warnings are silent."),
    Option("verify_autograd_array_access", BOOLEAN, False, GLOBAL, HONOURED,
           "A tape copies all that a gradient needs at once, in case something writes it that no tape can see."),
    Option("launch_array_access_mode", member_of(LaunchArrayAccessMode), LaunchArrayAccessMode.RELAXED,
           GLOBAL, HONOURED,
           "STRICT: a launch takes only arrays of its own device. Otherwise, any that the device can reach."),
    Option("legacy_scalar_return_types", BOOLEAN, False, GLOBAL, HONOURED,
           "In Python, components and results are plain numbers, not float64, int16 and so on."),
    Option("version", TEXT, VERSION, GLOBAL, HONOURED,
           "Treadle's version, for programs to read. Under `treadle run`, that of the Warp that it follows."),
    # Decorator arguments
    Option("name", IDENTIFIER, None, KERNEL + FUNCTION, HONOURED,
           "The key of the kernel or function, which names its native code. None: from the Python function."),
    Option("module", MODULE_OR_NAME, None, KERNEL + FUNCTION, HONOURED,
           'The module that it joins. None: that of its Python file. "unique": one of its own.'),
    Option("module_options", MAPPING, None, KERNEL, HONOURED,
           'Options of the module that `module="unique"` makes.'),
    Option("inline", BOOLEAN, None, FUNCTION, HONOURED,
           "False keeps calls out of line, True inlines them. None: the back end's choice."),
    # Refused
    Option("enable_array_function_overrides", BOOLEAN, False, GLOBAL, REFUSED,
           "Let `__warp_function__` override host functions."),
    # Accepted for the sake of programs written for Warp
    Option("enable_vector_component_overwrites", BOOLEAN, False, GLOBAL, NO_MEANING,
           "A component may always be assigned many times."),
    Option("enable_tiles_in_stack_memory", BOOLEAN, True, GLOBAL, NO_MEANING,
           "Treadle chooses where tiles are stored."),
    Option("enable_mathdx_fft", BOOLEAN, True, GLOBAL + MODULE, NO_MEANING,
           "Tile FFTs are always Treadle's own."),
    Option("enable_wide_array_access", BOOLEAN, True, GLOBAL, NO_MEANING,
           "The compiler chooses the width of each access."),
    Option("enable_graph_capture_module_load_by_default", BOOLEAN, True, GLOBAL, NO_MEANING,
           "Kernels can be compiled during a capture."),
    Option("deterministic_debug", BOOLEAN, False, GLOBAL, NO_MEANING,
           "Too many records of deterministic atomics are always reported."),
    Option("use_precompiled_headers", BOOLEAN, True, GLOBAL, NO_MEANING,
           "Generated code includes no headers."),
    Option("legacy_cpu_linker", BOOLEAN, False, GLOBAL, NO_MEANING,
           "There is one linker."),
    Option("load_module_max_workers", or_none(integer(0)), 0, GLOBAL, NO_MEANING,
           "Kernels compile on as many cores as `cpu_threads` allows."),
    Option("verbose_warnings", BOOLEAN, False, GLOBAL, NO_MEANING,
           "Warnings always give their place in the source."),
    Option("quiet", BOOLEAN, False, GLOBAL, NO_MEANING,
           "From earlier versions of Warp. Treadle prints no banner."),
    Option("verbose", BOOLEAN, False, GLOBAL, NO_MEANING,
           "From earlier versions of Warp. Use `log_level`."),
)
# fmt: on

OPTIONS = {option.name: option for option in _TABLE}


def is_checked(options: Mapping[str, object]) -> bool:
    """Whether a kernel with these options looks for NaNs or data races."""
    return bool(options["verify_fp"] or options.get("check_races"))


def options_at(scope: str) -> list[Option]:
    return [option for option in _TABLE if scope in option.scopes]


def find_option(name: str, scope: str, error: type[Exception] = ValueError) -> Option:
    """The option of this name, if it can be set at `scope`; otherwise raise `error` with a hint."""
    option = OPTIONS.get(name)
    if option is None:
        raise error(f"there is no {scope} option '{name}'" + suggestion(name, (o.name for o in options_at(scope))))
    if scope not in option.scopes:
        raise error(f"'{name}' is not a {scope} option; it is set at {' or '.join(option.scopes)} scope")
    return option


def check_options(values: Mapping[str, object], scope: str) -> None:
    """Raise unless every name is an option of this scope and every value is allowed."""
    for name, value in values.items():
        find_option(name, scope).check(value, scope)
