//! Tells whose code a native frame runs, from its module, its source file and its function.

use super::memory::MemoryCall;
use super::{CodeOwner, Frame, Module, Role};

/// The file names of the GPUs' drivers and runtimes start so.
const RUNTIME_MODULES: &str = "libcuda. libcudart. libcudart- libamdhip64. libhsa-runtime64.";
/// The file names of the system's, the vendors' and the frameworks' other modules start so.
const FRAMEWORK_MODULES: &str = "ld-linux libc. libc- libc++ libffi libgcc_s. libgomp libiomp libomp \
                                 libpthread libstd- libstdc++. libtbb libgpufetto libpython python3 \
                                 libcublas libcudnn libcufft libcufile libcurand libcusolver \
                                 libcusparse libcutensor libnccl libnpp libnvidia- libnvinfer \
                                 libnvjpeg libnvshmem libMIOpen libhipblas librccl librocblas \
                                 librocfft libc10 libtorch libtensorflow libjax libxla xla_ \
                                 pjrt_ libcupti libToolsInjection ld-2. libdl. libdl- libm. libm-";
/// These parts of a path mark the sources of compilers and toolkits, the files that nvcc makes,
/// and the functions of our own API that a program inlines.
const FRAMEWORK_SOURCES: &str = "/include/c++/ /rustc/ /rustlib/src/ /usr/include/ /usr/local/cuda \
                                 -linux/include/ /include/cuda_runtime /include/crt/ /include/cub/ \
                                 /include/thrust/ /include/cccl/ /opt/rocm .cudafe1. /src/tracer/api/";
/// These parts of a path mark the modules and the sources of installed libraries.
const LIBRARY_PATHS: &str = "/.cargo/registry/ /.cargo/git/ /usr/lib/ /usr/lib64/ /usr/local/lib/ \
                             /usr/local/include/";
/// The names of the functions that a program links in from such sources start so.
const FRAMEWORK_FUNCTIONS: &str = "std:: core:: alloc:: __gnu_cxx:: __libc_ __rust gpufetto:: \
                                   cudarc:: cust:: cuda:: cub:: thrust:: at:: c10:: torch:: xla:: \
                                   stream_executor:: tsl:: absl::";
/// These start the names of the vendors' libraries' functions, if a capital letter follows.
const VENDOR_PREFIXES: &str = "cublas cudnn cufft curand cusolver cusparse nccl pnccl";
/// These start the names of the inner functions of a CUDA runtime that was linked statically.
const RUNTIME_FUNCTIONS: &str = "libcudart_static_ __cudart cudart::";
/// The compilers make a function with one of these in its name for each kernel, to launch it.
const LAUNCH_STUBS: &str = "__device_stub_ __wrapper__device_stub_";

impl CodeOwner {
    /// Returns the owner of a frame in `module`. The frame's file is its source, if it has a line.
    pub fn of_native(frame: &Frame, module: &Module) -> Self {
        // Rust writes a trait's method as `<Type as Trait>::method`.
        let function = frame.function.trim_start_matches(['<', '&']);
        let is_vendors = VENDOR_PREFIXES.split(' ').any(|prefix| has_prefix(function, prefix));
        let has_source = frame.line > 0;
        if Self::of_module(module) == Self::Framework
            || is_gpu_runtime(frame, module)
            || (has_source && contains_any(&frame.file, FRAMEWORK_SOURCES))
            || starts_with_any(function, FRAMEWORK_FUNCTIONS)
            || (is_vendors && !has_source)
            || function == "_start"
        {
            return Self::Framework;
        }
        let of_source = if has_source { Self::of_path(&frame.file) } else { Self::User };
        of_source.max(Self::of_module(module))
    }

    pub fn of_module(module: &Module) -> Self {
        let name = module.file_name();
        if starts_with_any(name, RUNTIME_MODULES) || starts_with_any(name, FRAMEWORK_MODULES) {
            return Self::Framework;
        }
        Self::of_path(&module.path)
    }

    fn of_path(path: &str) -> Self {
        if path.contains("-packages/") || path.contains("/lib/python3") {
            Self::of(path)
        } else if contains_any(path, LIBRARY_PATHS) {
            Self::Library
        } else {
            Self::User
        }
    }
}

/// Returns whether a frame is a part of the GPU call itself: a function of the driver or of the
/// runtime, or a launch stub.
pub fn is_gpu_runtime(frame: &Frame, module: &Module) -> bool {
    let function = plain_function_name(&frame.function);
    // A program's own `cudaCheck` has a vendor's prefix too, so the name also has to have a role.
    let api_name = function.trim_start_matches('_');
    let is_api = ["cuda", "cu", "hip"].iter().any(|prefix| has_prefix(api_name, prefix))
        && (Role::of(api_name) != Role::Other
            || MemoryCall::of(api_name).is_some()
            || api_name.starts_with("cudaGraphAdd"))
        && (frame.line == 0 || contains_any(&frame.file, FRAMEWORK_SOURCES));
    is_api
        || is_runtime_module(module)
        || starts_with_any(&frame.function, RUNTIME_FUNCTIONS)
        || starts_with_any(function, LAUNCH_STUBS)
}

/// Returns whether `module` is a GPU's runtime or its driver.
pub fn is_runtime_module(module: &Module) -> bool {
    starts_with_any(module.file_name(), RUNTIME_MODULES)
}

pub fn is_driver(module: &Module) -> bool {
    module.file_name().starts_with("libcuda.")
}

/// Returns whether `stub` launches the kernel that `caller` is named after. nvcc gives each kernel
/// a host function of the same name, which does nothing but call the stub.
pub fn is_stub_of(stub: &str, caller: &str) -> bool {
    let (stub, kernel) = (plain_function_name(stub), plain_function_name(caller));
    // A mangled name has each of its parts after the part's length.
    let is_in = |mangled: &str| mangled.contains(&format!("{}{kernel}", kernel.len()));
    stub.strip_prefix("__device_stub_").is_some_and(is_in)
        || stub.strip_prefix("__wrapper__device_stub_") == Some(kernel)
}

/// Returns a C++ or Rust function's name without its scopes and its template's arguments.
pub fn plain_function_name(function: &str) -> &str {
    let (mut depth, mut start, mut end) = (0usize, 0, None);
    for (index, character) in function.char_indices() {
        match character {
            '<' => {
                depth += 1;
                end = end.or(Some(index));
            }
            '>' => depth = depth.saturating_sub(1),
            ':' if depth == 0 => (start, end) = (index + 1, None),
            _ => {}
        }
    }
    &function[start..end.unwrap_or(function.len())]
}

fn has_prefix(name: &str, prefix: &str) -> bool {
    name.strip_prefix(prefix).is_some_and(|rest| rest.starts_with(char::is_uppercase))
}

fn starts_with_any(text: &str, starts: &str) -> bool {
    starts.split(' ').any(|start| text.starts_with(start))
}

fn contains_any(text: &str, parts: &str) -> bool {
    parts.split(' ').any(|part| text.contains(part))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn frame(function: &str, source: &str) -> Frame {
        Frame { file: source.into(), function: function.into(), line: (!source.is_empty()).into() }
    }

    #[test]
    fn an_owner_follows_from_the_module_the_source_and_the_function() {
        use CodeOwner::{Framework, Library, User};
        let (own, packages) = ("/home/me/bin/solver", "/venv/lib/python3.12/site-packages");
        for (module, function, source, owner) in [
            (own, "check_errors", "", User),
            (own, "cudaCheck", "", User),
            (own, "cudaMemcpyRows", "/home/me/copy.cu", User),
            (own, "solver+0x1234", "", User),
            (own, "<solver::Grid as core::ops::Drop>::drop", "/home/me/src/main.rs", User),
            ("/home/me/libcudakernels.so", "relax", "", User),
            (own, "rayon::join", "/home/me/.cargo/registry/src/rayon/join.rs", Library),
            ("/usr/lib/libopencv_core.so.4", "cv::cuda::GpuMat::upload", "", Library),
            (&format!("{packages}/vllm/_C.abi3.so"), "paged_attention", "", Library),
            (own, "_start", "", Framework),
            (own, "cudaDeviceSynchronize", "", Framework),
            (own, "cudaLaunchKernel<char>", "/opt/cuda/include/cuda_runtime.h", Framework),
            (own, "libcudart_static_4d8b33", "", Framework),
            (own, "__cudart1043", "", Framework),
            (own, "__device_stub__Z6jacobiPKfPfi", "", Framework),
            (own, "cublasSgemm_v2", "", Framework),
            (own, "operator()", "/usr/lib/gcc/../../include/c++/12/bits/invoke.h", Framework),
            (own, "call_once<fn(), ()>", "/rustc/abc/library/core/src/ops.rs", Framework),
            (own, "<std::thread::Packet<T> as Drop>::drop", "", Framework),
            ("/lib/libc.so.6", "start_thread", "", Framework),
            ("/opt/nccl/libnccl.so.2", "libnccl.so.2+0x10", "", Framework),
            (&format!("{packages}/jax_plugins/xla_cuda13/xla_cuda_plugin.so"), "f", "", Framework),
            (&format!("{packages}/jaxlib/_jax.so"), "f", "", Framework),
        ] {
            let module = Module { path: module.into(), ..Module::default() };
            assert_eq!(
                CodeOwner::of_native(&frame(function, source), &module),
                owner,
                "{function}"
            );
        }
    }

    #[test]
    fn a_kernels_host_function_is_known_by_its_stub() {
        for (stub, caller, is_its_own) in [
            ("__device_stub__Z6jacobiPKfPfi", "jacobi", true),
            ("__device_stub__ZN4grid5relaxEPf", "grid::relax", true),
            ("__wrapper__device_stub_scale<ns::Half>", "scale<ns::Half>", true),
            ("__device_stub__Z13jacobi_kernelPf", "jacobi", false),
            ("cudaLaunchKernel", "jacobi", false),
        ] {
            assert_eq!(is_stub_of(stub, caller), is_its_own, "{stub}");
        }
    }
}
