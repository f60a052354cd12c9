//! `examples/pretrain`.

use shapewise::prelude::*;

use crate::common::*;
use crate::examples::{failure, run, stdout};

#[path = "../../examples/pretrain/model.rs"]
mod model;

/// As in `make_nanochat.py`.
fn scrambled(count: usize, seed: u64) -> impl Iterator<Item = u64> {
    (1000 * seed..).take(count).map(|at| (at * at % 1_000_003 * 7919 + at) % 1021)
}

#[test]
fn ten_steps_have_the_losses_of_pytorch() -> Result<()> {
    let mut gpt = model::Gpt::new(model::Vocab::size(1024), 0, &mut Rng::new(0));
    for (seed, (_, mut param)) in (0..).zip(gpt.parameters()) {
        let weights: Vec<f32> =
            scrambled(param.tensor().len(), seed).map(|x| (x as f32 - 510.0) / 4096.0).collect();
        param.set(&tensor(&weights, &param.tensor().sizes()))?;
    }
    let mut optimizer = model::optimizer();
    let mut step = TrainStep::new(&mut gpt, &mut optimizer, model::Gpt::loss);
    let mut losses = Vec::new();
    for seed in 0..10 {
        let tokens =
            model::Ids::from_vec(scrambled(8 * 257, seed).map(|x| (x % 61) as u32).collect(), [8, 257])?;
        let [inputs, targets] = [0, 1].map(|start| tokens.narrow_sized::<1, _>(start, model::Seq::size(256)));
        losses.extend(values(&step.call((inputs, targets))?));
    }
    let expected: Vec<f64> = serde_json::from_str(include_str!("../fixtures/nanochat.json")).unwrap();
    assert_near("losses", &losses, &expected, 1e-4, 0.0);
    Ok(())
}

#[test]
fn it_learns_from_a_text_or_from_tokens_and_names_bad_input() {
    let folder = folder("pretrain");
    let [text, tokens, short] = ["text.txt", "tokens.bin", "short.txt"].map(|name| folder.join(name));
    std::fs::write(&text, "to be, or not to be. ".repeat(30)).unwrap();
    std::fs::write(&tokens, (0..600u16).flat_map(|at| (at % 7 * 50).to_le_bytes()).collect::<Vec<_>>())
        .unwrap();
    std::fs::write(&short, "to be").unwrap();
    let pretrain = |path: &std::path::Path, vocabulary| {
        run(
            "pretrain",
            &[path.to_str().unwrap(), "--steps", "12", "--bos", "0", "--vocabulary", vocabulary],
            &[],
        )
    };
    for path in [&text, &tokens] {
        let printed = stdout(pretrain(path, "301"));
        let (steps, loss) = printed.trim().rsplit_once(' ').unwrap();
        assert!(steps.starts_with("step 10 loss ") && steps.ends_with("\nstep 12 loss"), "{printed}");
        // A guess among all tokens costs more than 5.5.
        assert!(loss.parse::<f64>().unwrap() < 3.5, "{printed}");
    }
    assert_contains(&failure(pretrain(&tokens, "300")), &["300 is out of range"]);
    assert_contains(&failure(pretrain(&short, "300")), &["5 tokens"]);
}
