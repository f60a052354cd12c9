//! The GPU backends, on the emulator in `tests/emulator`, which stands in for the vendors' libraries.
//!
//! They need g++ and OpenBLAS, and leave their kernels in `emulator/cache`. The slow ones are ignored by default.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use shapewise::prelude::*;

use crate::common::*;
use crate::examples::{self, failure, stdout};

const NEEDED: [&str; 6] =
    ["libcuda.so", "libnvrtc.so", "libcublasLt.so", "libamdhip64.so.7", "libhiprtc.so.7", "libhipblas.so.3"];
const OPTIONAL: [&str; 10] = [
    "libcudnn.so",
    "libcudnn_graph.so.9",
    "libcudnn_ops.so.9",
    "libcudnn_cnn.so.9",
    "libcudnn_heuristic.so.9",
    "libcudnn_engines_precompiled.so.9",
    "libcudnn_engines_runtime_compiled.so.9",
    "libcublasLt.so.13",
    "libcutensor.so.2",
    "libhiptensor.so.0",
];

static EMULATOR: LazyLock<PathBuf> = LazyLock::new(|| {
    // A child finds it built.
    if let Some(folder) = std::env::var_os("EMULATOR_FOLDER") {
        return folder.into();
    }
    let (sources, folder) =
        (Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/emulator"), folder("emulator"));
    std::fs::copy(sources.join("kernel.h"), folder.join("kernel.h")).unwrap();
    let mut compiler = Command::new("g++");
    compiler.args("-std=c++17 -O1 -Wall -Werror -shared -fPIC -Wl,-soname,libemulator.so -o".split(' '));
    compiler.arg(folder.join("libemulator.so")).args(
        ["threads.cpp", "instructions.cpp", "streaming.cpp", "driver.cpp", "libraries.cpp", "nccl.cpp"]
            .map(|file| sources.join(file)),
    );
    stdout(compiler.arg("-l:libopenblas.so.0").output().expect("g++ is not installed"));
    folder
});

/// Makes `command` find the emulator under the names of `libraries`. Returns a function that counts its calls.
fn emulate(
    command: &mut Command,
    name: &str,
    libraries: &[&str],
) -> impl Fn() -> BTreeMap<String, usize> + use<> {
    let links = folder(&format!("emulated_{name}"));
    for library in libraries {
        std::os::unix::fs::symlink(EMULATOR.join("libemulator.so"), links.join(library)).unwrap();
    }
    let trace = links.join("trace");
    command.env("LD_LIBRARY_PATH", &links).env("ROCM_PATH", &links).env("OPENBLAS_NUM_THREADS", "1");
    command
        .env("EMULATOR_FOLDER", &*EMULATOR)
        .env("EMULATOR_TRACE", &trace)
        .env("SHAPEWISE_CACHE", EMULATOR.join("cache"));
    move || calls(&std::fs::read_to_string(&trace).unwrap())
}

fn calls(trace: &str) -> BTreeMap<String, usize> {
    let mut counts = BTreeMap::new();
    trace.lines().for_each(|call| *counts.entry(call.to_owned()).or_default() += 1);
    counts
}

#[test]
#[ignore = "needs the emulator"]
fn device_check_passes_for_both_vendors_in_both_thread_orders() {
    let all = [&NEEDED[..], &OPTIONAL].concat();
    let on_cublas = [
        "bf16 gemm",
        "tf32 gemm",
        "bias",
        "residual",
        "bf16 result",
        "even large gemm",
        "gelu",
        "gelu with input",
        "gelu gradient",
    ];
    let on_cudnn = [
        "convolution",
        "input gradient",
        "filter gradient",
        "bf16 convolution",
        "tf32 convolution",
        "f32 convolution",
    ];
    let of_cuda = [
        &on_cublas[..],
        &on_cudnn,
        &["contraction", "replay", "wgmma", "approximate", "copy", "early launch"],
    ]
    .concat();
    let runs = [
        ("cuda", "", &all[..], &of_cuda[..]),
        ("hip", "reversed", &all, &["bf16 gemm", "contraction", "replay"]),
        ("cuda", "reversed", &NEEDED, &["gemm", "wgmma"]),
        ("hip", "", &NEEDED, &["gemm"]),
    ];
    for (device, order, libraries, used) in runs {
        let mut command = examples::command("device_check", &["--device", device]);
        let counted = emulate(command.env("EMULATOR_REVERSED", order), "check", libraries);
        let printed = stdout(command.output().unwrap());
        let [blas, tensor] =
            if device == "cuda" { ["cuBLASLt", "cuTENSOR"] } else { ["hipBLAS", "hipTensor"] };
        assert_eq!([blas, tensor].map(|library| printed.contains(library)), [true, libraries == all]);
        assert!(
            used.iter().all(|&call| counted().contains_key(call)),
            "{:?} lacks one of {used:?}",
            counted()
        );
        assert_eq!(printed.contains("convolutions ran on cuDNN"), used.contains(&"convolution"));
        assert!(!counted().contains_key("odd large gemm") || device == "hip");
    }
}

#[test]
#[ignore = "needs the emulator"]
fn attention_takes_the_tensor_cores_of_each_generation() {
    // An sm_86 has the least shared memory.
    for (capability, used) in [("80", "mma"), ("86", "mma"), ("90", "wgmma")] {
        for check in ["attention_in_bf16", "wide_heads_in_bf16", "documents_in_bf16"] {
            let (_, _, calls) = check_with("generations", "cuda", check, ("EMULATOR_CAPABILITY", capability));
            assert!(
                calls.contains_key(used) && (capability == "90" || !calls.contains_key("wgmma")),
                "{check} on sm_{capability}: {calls:?}"
            );
        }
    }
}

#[test]
#[ignore = "needs the emulator"]
fn weights_are_streamed_where_launches_do_not_overlap() {
    for capability in ["75", "80", "86"] {
        let checks = "streamed_decoder streamed_experts streamed_q4_0 pages_on_cores";
        let (_, _, calls) = check_with("no_overlap", "cuda", checks, ("EMULATOR_CAPABILITY", capability));
        assert_eq!(["mma", "early launch"].map(|call| calls.contains_key(call)), [capability != "75", false]);
    }
}

#[test]
#[ignore = "needs the emulator"]
fn tensor_cores_and_approximations_are_used_only_where_they_may_be() {
    for (capability, checks, call) in
        [("75", "attention_in_bf16", "mma"), ("90", "attention_options training exp", "approximate")]
    {
        let mut command = examples::command("device_check", &["--device", "cuda"]);
        let counted = emulate(
            command.args(checks.split(' ')).env("EMULATOR_CAPABILITY", capability),
            "may_be",
            &NEEDED,
        );
        stdout(command.output().unwrap());
        assert_eq!(counted().get(call), None);
    }
}

#[test]
#[ignore = "needs the emulator"]
fn device_check_passes_with_64_bit_positions() {
    let mut command = examples::command("device_check", &["--device", "cuda"]);
    let counted = emulate(&mut command, "wide", &NEEDED);
    stdout(
        command.env("EMULATOR_WIDE", "yes").env("SHAPEWISE_CACHE", folder("wide_cache")).output().unwrap(),
    );
    assert!(counted()["widened"] > 500);
}

#[test]
#[ignore = "needs the emulator"]
fn device_check_fails_on_a_wrong_kernel() {
    let mut command = examples::command("device_check", &["--device", "cuda", "sin", "tanh"]);
    let _ = emulate(&mut command, "wrong", &NEEDED);
    let output = command
        .env("EMULATOR_FLAGS", "-DWRONG_TANH")
        .env("SHAPEWISE_CACHE", folder("wrong_cache"))
        .output()
        .unwrap();
    let printed = String::from_utf8(output.stdout).unwrap();
    let verdicts: Vec<&str> = printed.lines().skip(2).map(|line| line.rsplit("  ").next().unwrap()).collect();
    assert_eq!(
        (output.status.code(), &verdicts[..]),
        (Some(1), &["ok", "MISMATCH", "1 of 2 checks passed"][..])
    );
}

#[test]
#[ignore = "needs the emulator"]
fn the_tests_of_the_ops_and_the_examples_pass() {
    let mut command = Command::new(std::env::current_exe().unwrap());
    let of_ops = "pytorch:: edge_cases:: elements:: random:: custom_ops:: properties::every_op properties::random kernels:: \
        layers:: optimizers:: inference:: scan:: ctc:: linalg:: fourier:: experts:: devices::mixed convolution::few_channels --skip large --skip threads";
    let of_examples =
        "examples::xor examples::plugin examples::autograd examples::inspect pretrained::finetune";
    command.args(of_ops.split_whitespace()).args(of_examples.split(' '));
    let counted =
        emulate(command.env("SHAPEWISE_TEST_DEVICE", "cuda:0"), "ops", &[&NEEDED[..], &OPTIONAL].concat());
    stdout(command.output().unwrap());
    assert!(counted()["launch"] > 1000);
}

#[test]
#[ignore = "needs the emulator"]
fn tiny_lm_trains_and_resumes_as_on_the_cpu() {
    let losses = |device: &str| {
        let path = folder(&format!("tiny_lm_on_{device}")).join("run");
        let flags = ["--device", device, "--checkpoint", path.to_str().unwrap()];
        let run = |more: &str| {
            let more = more.split(' ').chain("--log-interval 1 --eval-batches 1 --generate 1".split(' '));
            let mut command =
                examples::command("tiny_lm", &flags.into_iter().chain(more).collect::<Vec<_>>());
            let _ = emulate(&mut command, "tiny_lm", &NEEDED);
            stdout(command.output().unwrap())
        };
        let printed = run("--steps 1") + &run("--steps 2 --resume");
        printed.lines().filter_map(|line| line.split_once("loss ")?.1.parse().ok()).collect::<Vec<f64>>()
    };
    let expected = losses("cpu");
    assert_eq!(expected.len(), 4);
    assert_near("losses", &losses("cuda"), &expected, 1e-4, 0.);
}

#[cfg(feature = "mpi")]
#[test]
#[ignore = "needs the emulator"]
fn ranks_on_gpus_sum_through_nccl_where_it_is_installed() {
    use crate::cluster::{losses, mpirun, tiny_lm};
    let run = |ranks, device: &str, libraries: &[&str], two_gpus: &str| {
        let flags = format!("--steps 1 --batch-size 2 --dropout 0 --learning-rate 1e-3 --device {device}");
        let mut command = mpirun(ranks, &tiny_lm(&flags, &folder("ranks_on_gpus").join("run")));
        let counted = emulate(command.env("EMULATOR_TWO_GPUS", two_gpus), "ranks", libraries);
        (losses(&stdout(command.output().unwrap())), counted)
    };
    let (expected, _) = run(1, "cpu", &[], "");
    let nccl = &["libnccl.so.2"][..];
    for (nccl, two_gpus, sums) in [(nccl, "yes", Some(&2)), (nccl, "", None), (&[], "yes", None)] {
        let (losses, counted) = run(2, "cuda", &[&NEEDED, nccl].concat(), two_gpus);
        assert_near("losses", &losses, &expected, 1e-4, 0.);
        assert_eq!((losses.len(), counted().get("all_reduce")), (2, sums));
    }
}

#[test]
#[ignore = "needs the emulator"]
fn what_is_missing_is_named_in_one_line() {
    let cases = [
        ("cuda", "libcuda.so", "cannot use cuda:0: NVIDIA's driver was not found; install it"),
        ("cuda", "libnvrtc.so", "NVRTC was not found; install the CUDA toolkit"),
        ("cuda", "libcublasLt.so", "cuBLASLt was not found"),
        ("cuda:1", "", "cannot use cuda:1: there is one such GPU, with the number 0"),
        ("hip", "libamdhip64.so.7", "libamdhip64 was not found; install ROCm"),
        ("hip", "libhiprtc.so.7", "libhiprtc was not found"),
        ("hip", "libhipblas.so.3", "libhipblas was not found"),
        ("hip:99999999999", "", "`rocminfo` lists them"),
    ];
    let without = |device, missing| {
        let mut command = examples::command("device_check", &["--device", device, "neg"]);
        let _ = emulate(
            &mut command,
            "missing",
            &NEEDED.into_iter().filter(|&name| name != missing).collect::<Vec<_>>(),
        );
        command.output().unwrap()
    };
    for (device, missing, cause) in cases {
        assert_contains(&failure(without(device, missing)), &[cause]);
    }
    for (missing, best) in [("", "cuda:0 against"), ("libnvrtc.so", "hip:0 against")] {
        assert!(stdout(without("best", missing)).starts_with(best));
    }
}

#[test]
#[ignore = "needs the emulator"]
fn libraries_that_would_go_wrong_are_not_used() {
    let all = [&NEEDED[..], &OPTIONAL].concat();
    let run = |device, check, setting: (&str, &Path), libraries: &[&str]| {
        let mut command = examples::command("device_check", &["--device", device, check]);
        let counted = emulate(command.env(setting.0, setting.1), "unused", libraries);
        (command.output().unwrap(), counted)
    };
    let on = |name| (name, Path::new("1"));
    let whole_but_one: Vec<&str> = all.iter().copied().filter(|&name| name != "libcudnn_ops.so.9").collect();
    let no_kernels = folder("rocblas");
    let cases = [
        // The one contraction is the trial.
        ("hip", "product_of_pairs", on("EMULATOR_WRONG_CONTRACTIONS"), &all, "contraction", Some(&1)),
        ("hip", "bias_and_residual", ("ROCBLAS_TENSILE_LIBPATH", &no_kernels), &all, "gemm", None),
        ("cuda", "bias_and_residual", on("EMULATOR_NO_ALGORITHMS"), &all, "gemm", None),
        ("cuda", "bias_and_residual", on("EMULATOR_NO_GRAPHS"), &all, "replay", None),
        ("hip", "bias_and_residual", on("EMULATOR_NO_GRAPHS"), &all, "replay", None),
        ("cuda", "image_batch", on("EMULATOR_REVERSED"), &whole_but_one, "convolution", None),
    ];
    for (device, check, setting, libraries, call, count) in cases {
        let (output, counted) = run(device, check, setting, libraries);
        assert_eq!(String::from_utf8_lossy(&output.stderr).contains("without a graph"), call == "replay");
        stdout(output);
        assert_eq!(counted().get(call), count, "{call}");
    }
    // Wherever rocBLAS is, its kernels lie beside it.
    for (architecture, runner) in [("gfx90a", "ran on hipBLAS"), ("gfx942", "ran on our own kernels")] {
        let mut command = examples::command("device_check", &["--device", "hip", "bias_and_residual"]);
        let _ = emulate(&mut command, "rocblas", &NEEDED);
        let kernels = EMULATOR.with_file_name("emulated_rocblas").join("rocblas/4.3/library");
        std::fs::create_dir_all(&kernels).unwrap();
        std::fs::write(kernels.join(format!("TensileLibrary_lazy_{architecture}.dat")), "").unwrap();
        assert_contains(&stdout(command.env_remove("ROCM_PATH").output().unwrap()), &[runner]);
    }
    let (output, _) = run("cuda", "neg", on("EMULATOR_OLD_DRIVER"), &all);
    assert_contains(&failure(output), &["NVRTC is of CUDA 13, and the driver of CUDA 12"]);
}

/// Runs `checks` of `device_check` with all libraries, and requires that they pass. Gives what it printed, its warnings and its calls.
fn check_with(
    name: &str,
    device: &str,
    checks: &str,
    setting: (&str, &str),
) -> (String, Vec<String>, BTreeMap<String, usize>) {
    let mut command = examples::command("device_check", &["--device", device]);
    command.args(checks.split(' ')).env(setting.0, setting.1);
    let counted = emulate(&mut command, name, &[&NEEDED[..], &OPTIONAL].concat());
    let output = command.output().unwrap();
    let warnings = String::from_utf8_lossy(&output.stderr).lines().map(str::to_owned).collect();
    (stdout(output), warnings, counted())
}

#[test]
fn generated_kernels_match_the_reference() {
    let checks = "gelu softmax sort gather scatter_add max_pool causal_attention norm_of_short_rows";
    for (device, order) in [("cuda", ""), ("hip", "reversed")] {
        let (printed, warnings, calls) =
            check_with("generated", device, checks, ("EMULATOR_REVERSED", order));
        assert_contains(&printed, &["8 of 8 checks passed"]);
        assert_eq!(warnings, [""; 0]);
        assert!(calls["launch"] > 50 && calls["replay"] > 5, "{calls:?}");
    }
}

#[test]
fn sixteen_sessions_with_forks_and_rewinds_give_the_tokens_of_the_cpu() {
    // Both must give exactly the tokens of the reference.
    let (on_gpu, warnings, _) = check_with("sessions", "cuda", "sessions", ("EMULATOR_REVERSED", ""));
    let on_cpu =
        stdout(examples::command("device_check", &["--device", "cpu", "sessions"]).output().unwrap());
    for printed in [on_gpu, on_cpu] {
        assert_contains(&printed, &["1 of 1 checks passed"]);
    }
    assert_eq!(warnings, [""; 0]);
}

#[test]
fn a_decoder_streams_its_weights_and_its_host_reads_a_token_while_the_next_pass_is_queued() {
    for order in ["", "reversed"] {
        let checks = "streamed_decoder streamed_q4_0 ends_of_requests";
        let (printed, _, calls) = check_with("streaming", "cuda", checks, ("EMULATOR_REVERSED", order));
        assert_contains(&printed, &["3 of 3 checks passed"]);
        assert!(calls["early launch"] > 100 && calls["wait with work queued"] > 20, "{calls:?}");
    }
}

#[test]
fn a_batch_is_read_ahead_whatever_its_requests_sample_by() {
    let (printed, _, calls) = check_with("ahead", "cuda", "ends_in_a_batch", ("EMULATOR_REVERSED", ""));
    assert_contains(&printed, &["1 of 1 checks passed"]);
    // With a single method alone read ahead, it would be 100.
    assert!(calls["wait with work queued"] > 110, "{calls:?}");
}

#[test]
fn a_launch_that_begins_early_and_does_not_wait_gives_a_wrong_result() {
    let mut command = examples::command("device_check", &["--device", "cuda", "streamed_q4_0"]);
    let _calls = emulate(command.env("EMULATOR_NO_WAITING", "1"), "no_waiting", &NEEDED);
    assert_contains(&String::from_utf8_lossy(&command.output().unwrap().stdout), &["MISMATCH"]);
}

#[test]
fn a_library_that_fails_to_run_a_product_is_replaced_by_our_kernels() {
    let checks = "bias_and_residual residual_of_one_row many_windows gelu_epilogues";
    let (printed, warnings, calls) = check_with("failing", "cuda", checks, ("EMULATOR_FAILING", "running"));
    assert_contains(
        &printed,
        &["matrix products ran on our own kernels", "convolutions ran on our own kernels"],
    );
    assert!(!printed.contains("ran on cu") && calls["replay"] > 0, "{printed}");
    assert_eq!(warnings.len(), 2, "{warnings:?}");
    assert_contains(&warnings[0], &["without cuBLASLt", "status 13"]);
    assert_contains(&warnings[1], &["without cuDNN", "status 5003"]);
}

#[test]
#[ignore = "needs the emulator"]
fn device_check_passes_though_every_library_fails_to_run() {
    for device in ["cuda", "hip"] {
        let mut command = examples::command("device_check", &["--device", device]);
        let counted = emulate(
            command.env("EMULATOR_FAILING", "running"),
            "all_failing",
            &[&NEEDED[..], &OPTIONAL].concat(),
        );
        stdout(command.output().unwrap());
        assert!(counted()["failure"] > 100 && !counted().contains_key("gemm"));
    }
}

#[test]
fn a_library_that_cannot_be_prepared_is_reported_once() {
    let checks = "bias_and_residual image_batch";
    let (_, warnings, calls) = check_with("unprepared", "cuda", checks, ("EMULATOR_FAILING", "preparing"));
    assert!(calls["failure"] > 4 && warnings.len() == 2, "{warnings:?}");
    assert_contains(&warnings[0], &["matrix products run more slowly", "cuBLASLt failed with the status 14"]);
    assert_contains(&warnings[1], &["convolutions run more slowly", "cuDNN failed with the status 1002"]);
}

#[test]
fn cublas_chooses_an_algorithm_that_suits_the_address_of_the_bias() {
    let (_, warnings, calls) = check_with("biases", "cuda", "sliced_biases", ("EMULATOR_REVERSED", ""));
    assert!(warnings.is_empty() && calls["bias"] > 0, "{warnings:?}");
}

#[test]
fn cudnn_is_passed_over_for_its_version_or_its_workspace() {
    // The setting, the warning, and whether the forward pass is still cuDNN's.
    let cases = [
        (("EMULATOR_CUDNN_VERSION", "8907"), "cuDNN is of version 8; put version 9", false),
        (("EMULATOR_CUDNN_VERSION", "100000"), "cuDNN is of version 10; put version 9", false),
        (("EMULATOR_CUDNN_WORKSPACE", "5000000000"), "cuDNN asks for a workspace of 5000 MB", true),
    ];
    for (setting, warning, is_used) in cases {
        let (_, warnings, calls) = check_with("cudnn", "cuda", "image_batch", setting);
        assert_eq!(warnings.len(), 1, "{warnings:?}");
        assert_contains(&warnings[0], &[warning]);
        assert_eq!(["convolution", "filter gradient"].map(|call| calls.contains_key(call)), [is_used, false]);
    }
}

/// A library at `path` that is the emulator, apart from the functions in `source`. It may call `trace`.
fn variant(path: &Path, source: &str) {
    let source_file = path.with_added_extension("cpp");
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    std::fs::write(&source_file, format!("#include \"emulator.h\"\nextern \"C\" {{ {source} }}")).unwrap();
    let mut compiler = Command::new("g++");
    compiler.args(["-shared", "-fPIC", "-I", concat!(env!("CARGO_MANIFEST_DIR"), "/tests/emulator")]);
    compiler.arg(source_file).arg("-o").arg(path).arg("-Wl,--no-as-needed");
    compiler.arg(EMULATOR.join("libemulator.so")).arg(format!("-Wl,-rpath,{}", EMULATOR.display()));
    stdout(compiler.output().unwrap());
}

/// In a child: opens the device that it was given, and prints that or why it cannot.
fn report_device() -> bool {
    let opened = child_path().map(|name| name.to_str().unwrap().parse::<Device>());
    opened.inspect(|device| println!("opened {device:?}")).is_some()
}

fn opening(device: &str) -> Command {
    let mut command = child("", Path::new(device));
    command.arg("--ignored");
    command
}

#[test]
#[ignore = "needs the emulator"]
fn cuda_libraries_are_chosen_by_the_driver_and_the_gpu() {
    if report_device() {
        return;
    }
    let cuda_12 = folder("cuda_12");
    let nvrtc =
        r#"int nvrtcVersion(int* major, int* minor) { trace("12"); *major = 12; return *minor = 0; }"#;
    variant(&cuda_12.join("libnvrtc.so.12"), nvrtc);
    variant(
        &cuda_12.join("libcublasLt.so.12"),
        r#"long cublasLtGetVersion() { trace("12"); return 120800; }"#,
    );
    let cuda_13 = ["libcuda.so", "libnvrtc.so", "libnvrtc.so.13", "libcublasLt.so.13"];
    let old_driver = ("EMULATOR_OLD_DRIVER", "yes");
    let gpu = |capability| ("EMULATOR_CAPABILITY", capability);
    // The setting, whether CUDA 12 is installed too, what is printed, and how many of its libraries are used.
    let cases = [
        (old_driver, true, "Ok(cuda:0)", Some(&2)),
        (gpu("61"), true, "Ok(cuda:0)", Some(&2)),
        (gpu("75"), true, "Ok(cuda:0)", None),
        (gpu("61"), false, "no longer supports this GPU (sm_61); install CUDA 12", None),
        (gpu("70"), false, "no longer supports this GPU (sm_70); install CUDA 12", None),
        (gpu("37"), true, "this GPU (sm_37) is too old", None),
    ];
    for ((name, value), has_12, expected, used) in cases {
        let mut command = opening("cuda:0");
        let counted = emulate(command.env(name, value), "versions", &cuda_13);
        let links = EMULATOR.with_file_name("emulated_versions");
        std::fs::write(links.join("trace"), "").unwrap();
        let path = [&links].into_iter().chain(has_12.then_some(&cuda_12));
        command.env("LD_LIBRARY_PATH", std::env::join_paths(path).unwrap());
        assert_contains(&stdout(command.output().unwrap()), &[expected]);
        assert_eq!(counted().get("12"), used, "{name}={value}");
    }
}

#[test]
#[ignore = "needs the emulator"]
fn the_libraries_of_two_rocm_installations_are_not_mixed() {
    if report_device() {
        return;
    }
    // The runtime is in ROCm's folder, and a stray hipBLAS is on the library path.
    let root = folder("rocm_6");
    let stray = folder("rocm_stray");
    variant(&root.join("lib/libamdhip64.so.6"), "int hipGetDeviceCount(int* to) { *to = 1; return 0; }");
    for library in ["libhiprtc.so.6", "libhipblas.so.2"] {
        std::os::unix::fs::symlink(EMULATOR.join("libemulator.so"), root.join("lib").join(library)).unwrap();
    }
    variant(&stray.join("libhipblas.so.3"), "int hipblasCreate(void*) { return 99; }");
    std::fs::copy(stray.join("libhipblas.so.3"), stray.join("libhipblas.so.2")).unwrap();
    let open = || {
        let mut command = opening("hip:0");
        let _ = emulate(&mut command, "mixed", &[]);
        stdout(command.env("ROCM_PATH", &root).env("LD_LIBRARY_PATH", &stray).output().unwrap())
    };
    assert_contains(&open(), &["Ok(hip:0)"]);
    for folder in [&root.join("lib"), &stray] {
        std::fs::remove_file(folder.join("libhipblas.so.2")).unwrap();
    }
    assert_contains(&open(), &["libhipblas was not found", "ROCm 6"]);
}

#[test]
#[ignore = "needs the emulator"]
fn a_rank_takes_its_own_gpu_under_any_launcher() {
    if report_device() {
        return;
    }
    let names =
        "OMPI_COMM_WORLD_LOCAL_RANK MPI_LOCALRANKID PMI_LOCAL_RANK MV2_COMM_WORLD_LOCAL_RANK SLURM_LOCALID";
    for name in names.split(' ') {
        let mut command = opening("cuda");
        // Within a job of Slurm's, the ranks of another launcher inherit its 0.
        command.env("EMULATOR_TWO_GPUS", "yes").env("SLURM_LOCALID", "0").env(name, "1");
        let _ = emulate(&mut command, "launchers", &NEEDED);
        assert_contains(&stdout(command.output().unwrap()), &["Ok(cuda:1)"]);
    }
    // A rank shares the first GPU only if it can see no other, and does not fall back to the CPU.
    let lacking = "cannot use cuda:2: there are 2 such GPUs";
    for (name, has_two, expected) in
        [("cuda", true, lacking), ("best", true, lacking), ("cuda", false, "Ok(cuda:0)")]
    {
        let mut command = opening(name);
        command.envs(has_two.then_some(("EMULATOR_TWO_GPUS", "yes"))).env("SLURM_LOCALID", "2");
        let _ = emulate(&mut command, "launchers", &NEEDED);
        assert_contains(&stdout(command.output().unwrap()), &[expected]);
    }
}

/// Runs the calling test again on each emulated GPU, which has `bytes` of memory, and gives that GPU there.
fn on_each_gpu(name: &str, bytes: usize, test: impl Fn(Device) -> Result<()>) -> Result<()> {
    if let Some(device) = child_path() {
        return test(device.to_str().unwrap().parse()?);
    }
    for device in ["cuda:0", "hip:0"] {
        let mut command = child("", Path::new(device));
        let _ = emulate(command.arg("--ignored").env("EMULATOR_MEMORY", bytes.to_string()), name, &NEEDED);
        assert_contains(&stdout(command.output().unwrap()), &["1 passed"]);
    }
    Ok(())
}

#[test]
#[ignore = "needs the emulator"]
fn a_repeated_step_is_replayed_and_waits_only_for_its_checks() -> Result<()> {
    on_each_gpu("replay", 50_000_000, |device| {
        let trace = || std::fs::read_to_string(std::env::var("EMULATOR_TRACE").unwrap()).unwrap();
        let (mut model, mut optimizer, (ids, next)) =
            (Gpt::new(0.1, 0), AdamW::new(1e-3).clip_norm(1.), text(2, 5));
        model.to_device(device)?;
        let batch = (on(device, &ids), on(device, &next));
        let mut step = |step: usize| {
            optimizer.set_learning_rate(1e-3 / step as f64);
            let (_, grads) = value_and_grad(&model, |model| model.loss(&batch));
            optimizer.step(&mut model, grads)
        };
        (1..=4).try_for_each(&mut step)?;
        let before = trace().len();
        (5..=7).try_for_each(&mut step)?;
        let mut counts = calls(&trace()[before..]);
        assert_eq!(
            ["set_parameters", "upload"].iter().filter_map(|call| counts.remove(*call)).sum::<usize>(),
            3
        );
        assert_eq!(counts, calls(&"replay\ndownload\nsynchronize\n".repeat(3)));

        // What cannot fail is only queued.
        let (x, before) = (on(device, &vector(&[1f32, 2.])), trace().len());
        let y = x.exp().matmul(&x);
        y.eval()?;
        assert!(!calls(&trace()[before..]).contains_key("synchronize"));
        device.synchronize()?;
        assert!(trace().ends_with("synchronize\n"));
        assert_values(&y, &[1f64.exp() + 2. * 2f64.exp()]);
        Ok(())
    })
}

#[test]
#[ignore = "needs the emulator"]
fn a_full_gpu_is_an_error_and_spare_memory_makes_room() -> Result<()> {
    on_each_gpu("memory", 50_000_000, |device| {
        let one = on(device, &vector(&[1u8]));
        let filled =
            |bytes: usize| DynTensor::<u8>::zeros_sized(Sizes::any([bytes])).cat::<0, _>(&one).eval();
        let uploaded = |bytes: usize| vector(&vec![0u8; bytes]).to_device(device).map(drop);
        assert_contains(
            &error_message(filled(60_000_000)),
            &["cannot allocate 60000001 bytes; try a smaller batch"],
        );
        assert_contains(&error_message(uploaded(60_000_000)), &["cannot allocate"]);
        // Together they are more than there is.
        (8..14).try_for_each(|megabytes| uploaded(megabytes << 20))?;
        assert_eq!((&one + &one).to_vec()?, [2]);
        Ok(())
    })
}

#[test]
#[ignore = "needs the emulator"]
fn a_library_that_lacks_memory_is_tried_again_without_the_spare_blocks() -> Result<()> {
    if child_path().is_some() {
        let device = Device::cuda(0)?;
        let images = on(device, &DynTensor::<f32>::ones_sized(Sizes::any([1, 8, 8, 8])).sin());
        let fill = || vector(&vec![0u8; 12_000_000]).to_device(device).map(drop);
        let expected = 1f64.sin().powi(2);
        fill()?;
        assert_near("product", &values(&images.matmul(&images)), &[8. * expected; 512], 1e-5, 0.);
        fill()?;
        assert_near(
            "convolution",
            &values(&images.conv2d(&images, Window::<1, 0>)),
            &[512. * expected],
            1e-3,
            0.,
        );
        return Ok(());
    }
    let mut command = child("", Path::new("cuda"));
    command.arg("--ignored").env("EMULATOR_MEMORY", "50000000").env("EMULATOR_HUNGRY", "10000000");
    let counted = emulate(&mut command, "hungry", &[&NEEDED[..], &OPTIONAL].concat());
    assert_contains(&stdout(command.output().unwrap()), &["1 passed"]);
    assert_eq!(
        ["hungry", "gemm", "convolution"].map(|call| counted().get(call).copied()),
        [Some(2), Some(1), Some(1)]
    );
    Ok(())
}

#[test]
#[ignore = "needs the emulator"]
fn a_new_plan_compiles_only_its_new_kernels() -> Result<()> {
    on_each_gpu("kernels", 50_000_000, |device| {
        let compiled = || {
            calls(&std::fs::read_to_string(std::env::var("EMULATOR_TRACE").unwrap()).unwrap())
                .get("compile")
                .copied()
        };
        // Sizes that no other test has, since the cache is shared.
        let [x, short, long] =
            [[13, 13], [13, 131], [13, 137]].map(|sizes| on(device, &normal(&sizes, &mut Rng::new(0))));
        let run = |y: &DynTensor| x.erf().matmul(y).log1p().eval();
        run(&short)?;
        let before = compiled().unwrap();
        run(&long)?;
        assert_eq!(compiled(), Some(before + 1));
        Ok(())
    })
}

#[test]
#[ignore = "needs the emulator"]
fn tensors_move_between_devices_and_threads_share_a_gpu() -> Result<()> {
    // Both vendors take their workspaces from it.
    on_each_gpu("moving", 100_000_000, |device| {
        let other: Device = if device == Device::cuda(0)? { "hip:0" } else { "cuda:0" }.parse()?;
        let x = on(device, &tensor(&[1f32, 2., 3., 4., 5., 6.], &[2, 3]));
        let view = x.narrow::<1, Const<2>>(1).flip::<0>();
        assert_eq!(on(other, &view).square().to_vec()?, [25., 36., 4., 9.]);
        assert_eq!(on(other, &x.narrow::<1, Const<0>>(1)).exp().to_vec()?, [0f32; 0]);
        let mixed = panic_message(|| &x + vector(&[1f32]));
        assert_contains(
            &mixed,
            &[&format!("different devices, {device} and cpu; move one with `to_device`")],
        );

        // A tensor that belongs to no device serves any, wherever it was computed.
        let range = DynTensor::<f32>::arange_sized(Sizes::any([3]));
        eval((&range, &x * 2.))?;
        assert_eq!((&range + vector(&[1f32])).to_vec()?, [1., 2., 3.]);
        assert_eq!((&range * on(other, &vector(&[2f32]))).to_vec()?, [0., 2., 4.]);

        std::thread::scope(|scope| {
            for thread in 0..4 {
                let x = &x;
                scope.spawn(move || {
                    for turn in 0..20 {
                        let factor = (thread * 20 + turn) as f32;
                        assert_eq!((x * factor).matmul(&x.t()).sum_all().item().unwrap(), 155. * factor);
                    }
                });
            }
        });
        Ok(())
    })
}
