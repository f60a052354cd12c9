//! Tokenizers, images, downloads and the examples that need them. The ignored tests fetch real models.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::{Path, PathBuf};

use shapewise::io::TensorFile;
use shapewise::models::*;
use shapewise::network::Config;
use shapewise::prelude::*;

use crate::common::*;
use crate::examples::{failure, run, stdout};
use crate::models::model_fixture;

/// A small random Llama whose tokens are bytes.
fn byte_model(name: &str) -> PathBuf {
    const CONFIG: &str = r#"{"model_type": "llama", "vocab_size": 256, "hidden_size": 32, "intermediate_size": 32,
        "num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 64}"#;
    let folder = folder(name);
    std::fs::write(folder.join("config.json"), CONFIG).unwrap();
    std::fs::copy(model_fixture("tokenizer.json"), folder.join("tokenizer.json")).unwrap();
    let model = Llama::new(&Config::from_json(CONFIG).unwrap(), &mut Rng::new(0)).unwrap();
    model.save_weights(folder.join("model.safetensors")).unwrap();
    folder
}

fn text(path: &Path) -> &str {
    path.to_str().unwrap()
}

/// The number that ends the first line which begins with `label`.
fn number(printed: &str, label: &str) -> f64 {
    let line = printed
        .lines()
        .find(|line| line.starts_with(label))
        .unwrap_or_else(|| panic!("no `{label}` in {printed}"));
    line.rsplit(' ').next().unwrap().parse().unwrap()
}

#[test]
fn a_stream_never_splits_a_character() -> Result<()> {
    let tokenizer = Tokenizer::load(&ModelFiles::open(byte_model("stream"))?)?;
    let (prompt, tokens) = (tokenizer.encode("né")?, tokenizer.encode("a€🦀 b")?);
    assert_eq!((tokens.len(), tokenizer.decode(&tokens)?), (10, "a€🦀 b".to_owned()));
    assert_eq!(
        tokenizer.stream(&prompt, tokens.into_iter().map(Ok)).collect::<Result<Vec<_>>>()?,
        ["a", "€", "🦀", " ", "b"]
    );
    Ok(())
}

#[test]
fn finetune_writes_adapters_that_generate_uses() {
    let folder = byte_model("finetune");
    let (model, corpus, adapters, scored) =
        (text(&folder), folder.join("corpus"), folder.join("out/adapters"), folder.join("scored"));
    std::fs::write(&corpus, "\u{feff}".to_owned() + &"héllo\r\n".repeat(200)).unwrap();
    std::fs::write(&scored, "héllo\r\nhéllo").unwrap();
    let flags = [
        "--model",
        model,
        text(&corpus),
        "--steps",
        "30",
        "--learning-rate",
        "0.02",
        "--output",
        text(&adapters),
    ];
    let printed = stdout(run("finetune", &flags, &[]));
    assert!(number(&printed, "step 30 validation") < number(&printed, "step 0 validation") - 2., "{printed}");

    let generate = |flags: &[&str]| run("generate", &[&["--model", model], flags].concat(), &[]);
    let score = |flags: &[&str]| {
        number(&stdout(generate(&[&["--score", text(&scored)], flags].concat())), "tokens 14 loss ")
    };
    for weights in ["f32", "q8", "q4"] {
        assert!(score(&["--adapter", text(&adapters), "--weights", weights]) < score(&[]) - 2.);
    }
    let sample = |seed| stdout(generate(&["--prompt", "hi", "--tokens", "30", "--seed", seed]));
    assert!(sample("1").starts_with("hi") && sample("1") == sample("1") && sample("1") != sample("2"));
    assert_contains(&failure(generate(&["--prompt", &"a".repeat(65)])), &["65 tokens", "context of 64"]);
    assert_contains(&failure(generate(&["--weights", "q3"])), &["expected f32, bf16, f16 or q8"]);
    assert_contains(
        &failure(generate(&["--adapter", text(&folder.join("model.safetensors"))])),
        &["no file of adapters"],
    );
}

#[test]
fn finetune_saves_when_its_output_closes() {
    let folder = byte_model("finetune_closed");
    let (corpus, adapters) = (folder.join("corpus"), folder.join("adapters"));
    std::fs::write(&corpus, "hello\n".repeat(200)).unwrap();
    let mut command = crate::examples::command("finetune", &["--model", text(&folder), text(&corpus)]);
    command.args(["--output", text(&adapters), "--steps", "99999", "--eval-interval", "99999"]);
    let mut child = command.stdout(std::process::Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines().map_while(Result::ok);
    assert!(lines.any(|line| line.starts_with("step 10 loss")));
    drop(lines);
    assert!(child.wait().unwrap().success());
    // The second matrix of each adapter starts as zeros.
    let file = TensorFile::open(&adapters).unwrap();
    let second = file.entries().iter().find(|entry| entry.name().contains("lora_B")).unwrap();
    assert!(values(&file.get::<Any, f32>(second.name()).unwrap()).iter().any(|&value| value != 0.));
}

#[test]
fn an_image_is_normalized_whatever_its_file_is_called() -> Result<()> {
    let folder = folder("image");
    let prepare = r#"{"pretrained_cfg": {"input_size": [3, 2, 2], "mean": [0.5, 0, 0], "std": [0.5, 1, 2], "crop_pct": 0.5}}"#;
    std::fs::write(folder.join("config.json"), prepare).unwrap();
    image::RgbaImage::from_pixel(20, 8, image::Rgba([255, 51, 255, 9]))
        .save_with_format(folder.join("misnamed.jpg"), image::ImageFormat::Png)
        .unwrap();
    let files = ModelFiles::open(&folder)?;
    assert_values(&read_image(folder.join("misnamed.jpg"), &files)?, &[[1.; 4], [0.2; 4], [0.5; 4]].concat());
    assert_contains(
        &error_message(read_image(folder.join("config.json"), &files)),
        &["config.json: it cannot be read as an image"],
    );
    Ok(())
}

/// Serves `folder` on this machine as the hub serves a model, but breaks off the first download of the weights.
fn flaky_hub(folder: PathBuf) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, mut has_failed) = (format!("http://{}", listener.local_addr().unwrap()), false);
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let request: Vec<String> = BufReader::new(&stream)
                .lines()
                .map_while(Result::ok)
                .take_while(|line| !line.is_empty())
                .collect();
            let name = request[0]
                .split(' ')
                .nth(1)
                .unwrap()
                .trim_start_matches("/some/model/resolve/main/")
                .trim_start_matches("/some/model/resolve/abc/");
            let Some(file) = std::fs::read(folder.join(name)).ok().filter(|_| !name.contains('/')) else {
                // For any other file it answers as a mirror does.
                let code =
                    if name == "generation_config.json" { "X-Error-Code: EntryNotFound\r\n" } else { "" };
                let _ = write!(
                    stream,
                    "HTTP/1.1 404 Not Found\r\n{code}Content-Length: 0\r\nConnection: close\r\n\r\n"
                );
                continue;
            };
            let is_get = request[0].starts_with("GET");
            let breaks = is_get && name == "model.safetensors" && !std::mem::replace(&mut has_failed, true);
            let (len, tag) = (file.len(), name.replace('.', ""));
            let head = format!("Content-Length: {len}\r\nETag: \"{tag}\"\r\nX-Repo-Commit: abc");
            let _ = write!(stream, "HTTP/1.1 200 OK\r\n{head}\r\nConnection: close\r\n\r\n");
            let _ = stream.write_all(&file[..if breaks { len / 2 } else { len * usize::from(is_get) }]);
        }
    });
    address
}

#[test]
fn generate_fetches_from_a_flaky_mirror_and_then_works_offline() {
    let (served, cache) = (byte_model("served"), folder("hub_cache"));
    let endpoint = flaky_hub(served.clone());
    let generate = |model: &str, offline: &str| {
        let settings = [
            ("HF_ENDPOINT", &endpoint[..]),
            ("HF_HUB_CACHE", text(&cache)),
            ("HF_HUB_OFFLINE", offline),
            ("HF_TOKEN", "none"),
            // As a proxy it would refuse every request.
            ("ALL_PROXY", &endpoint),
            ("no_proxy", "127.0.0.1"),
        ];
        crate::examples::command("generate", &["--model", model, "--tokens", "1"])
            .envs(settings)
            .output()
            .unwrap()
    };
    assert_contains(&failure(generate("some/model", "1")), &["not cached, and HF_HUB_OFFLINE is set"]);
    // What a mirror lacks for a while must not count as absent for good.
    let (weights, hidden) = (served.join("model.safetensors"), served.join("hidden"));
    std::fs::rename(&weights, &hidden).unwrap();
    assert_contains(&failure(generate("some/model", "")), &["it has no safetensors weights"]);
    std::fs::rename(&hidden, &weights).unwrap();
    assert_eq!(stdout(generate("some/model", "")), stdout(generate("some/model", "1")));
    let absent = cache.join("models--some--model/.no_exist/abc/generation_config.json");
    std::fs::remove_file(absent).expect("the hub's own word is noted");
    // Its end tokens may be others than those of config.json.
    let unsure = generate("some/model", "1");
    assert!(!unsure.status.success());
    assert_contains(
        &String::from_utf8_lossy(&unsure.stderr),
        &["cannot download its generation_config.json"],
    );
    assert_contains(&failure(generate("some/other", "")), &["some/other", "404", "check the name"]);
    assert_contains(&failure(generate("./no/such/folder", "")), &["neither a model's folder nor a name"]);
}

const GPT2: &str = "openai-community/gpt2";
const SMOLLM2: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

/// The path of Tiny Shakespeare, which is not part of this project.
fn corpus() -> String {
    std::env::var("SHAPEWISE_CORPUS").expect("SHAPEWISE_CORPUS is not set")
}

#[test]
#[ignore = "downloads 800 MB, and needs a corpus"]
fn on_the_corpus_real_models_score_as_in_transformers() {
    let opening = folder("real_scores").join("opening.txt");
    std::fs::write(&opening, &std::fs::read(corpus()).unwrap()[..1000]).unwrap();
    for (model, tokens, loss) in [(GPT2, 285, 4.38295), (SMOLLM2, 286, 3.58717)] {
        for (weights, tolerance) in [("f32", 0.001), ("bf16", 0.02), ("f16", 0.02), ("q8", 0.05)] {
            let printed = stdout(run(
                "generate",
                &["--model", model, "--weights", weights, "--score", text(&opening)],
                &[],
            ));
            assert_near(
                &format!("{model} in {weights}"),
                &[number(&printed, &format!("tokens {tokens} loss "))],
                &[loss],
                tolerance,
                0.,
            );
        }
    }
}

#[test]
#[ignore = "downloads 270 MB, and needs a corpus"]
fn on_the_corpus_lora_lowers_the_held_out_loss_of_smollm2() {
    let adapters = folder("real_lora").join("adapters");
    let flags = ["--model", SMOLLM2, &corpus(), "--steps", "50", "--output", text(&adapters)];
    let printed = stdout(run("finetune", &flags, &[]));
    assert!(
        number(&printed, "step 50 validation") < number(&printed, "step 0 validation") - 0.1,
        "{printed}"
    );
}

#[test]
#[ignore = "downloads 800 MB, and needs a corpus"]
fn on_the_corpus_real_models_decode_as_a_whole() -> Result<()> {
    assert_real_models_decode_as_a_whole(&std::fs::read_to_string(corpus()).unwrap()[..100])
}

#[test]
#[ignore = "downloads 800 MB"]
fn real_models_decode_as_a_whole() -> Result<()> {
    assert_real_models_decode_as_a_whole(
        "A cache holds the keys of earlier tokens, so each new one costs little.\n",
    )
}

fn assert_real_models_decode_as_a_whole(text: &str) -> Result<()> {
    for model in [GPT2, SMOLLM2] {
        assert_decodes_as_a_whole(model, text, Precision::F32, 1e-3)?;
        assert_decodes_as_a_whole(model, text, Precision::Q8, 2e-2)?;
    }
    Ok(())
}

fn assert_decodes_as_a_whole(name: &str, text: &str, precision: Precision, tolerance: f64) -> Result<()> {
    let files = ModelFiles::open(name)?;
    let ids = Tokenizer::load(&files)?.encode(text)?;
    let model = load_language_model(&files, precision)?;
    let tokens = |ids: &[u32]| Tokens::from_slice(ids, [1, ids.len()]).unwrap();
    let mut decode = model.decode(ids.len());
    let decoded: Vec<f64> = ids.chunks(1).flat_map(|id| values(&decode.feed(&tokens(id)))).collect();
    assert_near(name, &decoded, &values(&model.forward(&tokens(&ids))), tolerance, 0.);
    Ok(())
}

#[test]
#[ignore = "downloads 47 MB"]
fn resnet_18_gives_the_logits_of_timm() -> Result<()> {
    let image = crate::pytorch::wave(&[1, 3, 224, 224], 1., 0.013, 0.).cast().typed()?;
    let expected = TensorFile::open(model_fixture("resnet18.safetensors"))?.only::<Any, f64>()?.to_vec()?;
    assert_near(
        "logits",
        &values(&ResNet::load(&ModelFiles::open("timm/resnet18.a1_in1k")?)?.forward(&image)),
        &expected,
        1e-3,
        0.,
    );

    let path = folder("classify").join("stripes.png");
    image::GrayImage::from_fn(300, 200, |x, _| image::Luma([(x / 10 % 2 * 255) as u8])).save(&path).unwrap();
    let printed = stdout(run("classify", &[text(&path)], &[]));
    assert_eq!(
        printed.lines().filter(|line| line.split(' ').count() > 2 && line.contains("% ")).count(),
        5,
        "{printed}"
    );
    Ok(())
}
