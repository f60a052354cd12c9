//! Checkpoints: that they lose nothing, whatever happens to the process or the file.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::time::Duration;

use shapewise::io::{NamedTensors, TensorFile};
use shapewise::prelude::*;

use crate::common::*;

/// A run with every kind of state.
struct Run {
    model: (Linear<3, 4>, BatchNorm<Const<4>>, Dropout, Linear<4, 2>),
    optimizer: AdamW,
    progress: Progress,
}

impl Run {
    fn new(seed: u64) -> Self {
        let mut progress = Progress::new(Rng::new(seed));
        let rng = &mut progress.rng;
        let model = (Linear::new(rng), BatchNorm::new(), Dropout::new(0.5, rng), Linear::new(rng));
        Self { model, optimizer: AdamW::new(0.1), progress }
    }

    /// Three steps in, with a schedule and a rate that `new` knows nothing of.
    fn started() -> Self {
        let mut run = Self {
            optimizer: AdamW::new(0.03).schedule(Schedule::cosine(8, 0.1).warm_up(2)),
            ..Self::new(0)
        };
        run.progress.notes.insert("corpus".into(), "naïve".into());
        run.progress.epoch = 7;
        run.steps(3)
    }

    fn steps(mut self, steps: usize) -> Self {
        for _ in 0..steps {
            let x = Tensor::<shape![5, 3]>::normal(&mut self.progress.rng);
            let (_, grads) =
                value_and_grad(&self.model, |model| (model.forward(&x) - 1.).square().mean_all());
            self.optimizer.step(&mut self.model, grads).unwrap();
            self.progress.batch += 1;
        }
        self
    }

    fn saved(&self, path: &Path) -> Vec<u8> {
        Checkpoint::save(path, &self.model, &self.optimizer, &self.progress).unwrap();
        std::fs::read(path).unwrap()
    }

    fn restored(path: &Path) -> Self {
        let mut run = Self::new(99);
        run.progress = Checkpoint::open(path).unwrap().restore(&mut run.model, &mut run.optimizer).unwrap();
        run
    }
}

#[test]
fn a_restored_run_goes_on_bit_for_bit() {
    let path = folder("restored").join("run");
    let unbroken = Run::started().steps(4);
    Run::started().saved(&path);
    let resumed = Run::restored(&path).steps(4);
    assert_eq!((weights(&resumed.model), &resumed.progress), (weights(&unbroken.model), &unbroken.progress));
    assert_eq!(bits(&resumed.model.1.running_var.tensor()), bits(&unbroken.model.1.running_var.tensor()));
    assert_eq!(resumed.saved(&path), unbroken.saved(&path));

    let mut fresh = Run::new(5).model;
    fresh.load_weights(&path).unwrap();
    assert_eq!(weights(&fresh), weights(&unbroken.model));
}

#[test]
fn adam_goes_on_in_a_new_process() -> Result<()> {
    let (mut w, mut optimizer, progress) =
        (Param::new(Tensor::new([1f32, 2.])), Adam::new(0.1), Progress::new(Rng::new(0)));
    let step = |w: &mut Param<shape![2]>, optimizer: &mut Adam, slope: [f32; 2]| {
        let (_, grads) = value_and_grad(w, |w| (w.tensor() * Tensor::new(slope)).sum_all());
        optimizer.step(w, grads)
    };
    if let Some(path) = child_path() {
        Checkpoint::open(&path)?.restore(&mut w, &mut optimizer)?;
        step(&mut w, &mut optimizer, [-3., 1.])?;
        return Checkpoint::save(path, &w, &optimizer, &progress);
    }
    let path = folder("new_process").join("run");
    [[1., -2.], [0.5, 4.]].into_iter().try_for_each(|slope| step(&mut w, &mut optimizer, slope))?;
    assert_values(&w.tensor(), &[0.806782, 2.06339]);
    Checkpoint::save(&path, &w, &optimizer, &progress)?;
    let first = TensorFile::open(&path)?.entries().len();
    assert!(child("", &path).output().unwrap().status.success());

    step(&mut w, &mut optimizer, [-3., 1.])?;
    let second = TensorFile::open(&path)?;
    assert_values(&w.tensor(), &[0.841504, 2.021825]);
    assert_eq!((bits(&second.get::<Any, f32>("")?), second.entries().len()), (bits(&w.tensor()), first));
    Ok(())
}

type Large = Param<shape![300_000]>;

/// Saves weights that are all `generation`.
fn save_generation(path: &Path, generation: usize) -> Result<()> {
    let (model, mut progress) = (Large::new(Tensor::full(generation as f32)), Progress::new(Rng::new(0)));
    progress.epoch = generation;
    Checkpoint::save(path, &model, &Sgd::new(0.1), &progress)
}

fn load_generation(path: &Path) -> usize {
    let mut model = Large::new(Tensor::full(-1.));
    let generation = Checkpoint::open(path).unwrap().restore(&mut model, &mut Sgd::new(0.1)).unwrap().epoch;
    assert!(model.tensor().eq(generation as f32).all_all().item().unwrap());
    generation
}

#[test]
fn a_process_that_is_killed_while_it_saves_leaves_a_whole_checkpoint() {
    if let Some(path) = child_path() {
        for generation in load_generation(&path) + 1.. {
            save_generation(&path, generation).unwrap();
            println!("\nsaved {generation}");
        }
    }
    let folder = folder("killed");
    let (path, mut caught_writing) = (folder.join("run"), 0);
    save_generation(&path, 0).unwrap();
    for moment in 0..50 {
        let mut process = child("", &path).spawn().unwrap();
        let lines = BufReader::new(process.stdout.take().unwrap()).lines().map_while(Result::ok);
        let mut saved = lines.filter_map(|line| line.strip_prefix("saved ")?.parse::<usize>().ok());
        let first = saved.next().unwrap();
        std::thread::sleep(Duration::from_micros(moment * 311));
        process.kill().and_then(|()| process.wait()).unwrap();
        assert!(load_generation(&path) >= saved.last().unwrap_or(first));
        // Each process clears away what the one before it left.
        let files = folder.read_dir().unwrap().count();
        assert!(files <= 2);
        caught_writing += files - 1;
    }
    assert!(caught_writing > 0, "no kill came during a write");
}

#[cfg(unix)]
#[test]
fn a_write_that_fails_partway_leaves_the_last_checkpoint() {
    if let Some(path) = child_path() {
        return println!("{}", error_message(save_generation(&path, 2)));
    }
    let folder = folder("full_disk");
    save_generation(&folder.join("run"), 1).unwrap();
    for blocks in [0, 1, 100, 1000] {
        let output =
            child(&format!("trap '' XFSZ; ulimit -f {blocks}"), &folder.join("run")).output().unwrap();
        assert_contains(
            &String::from_utf8_lossy(&output.stdout),
            &["cannot write", "full_disk/run: File too large"],
        );
        assert_eq!((load_generation(&folder.join("run")), folder.read_dir().unwrap().count()), (1, 1));
    }
}

#[test]
fn threads_that_save_to_one_path_leave_one_of_their_checkpoints() {
    let path = &folder("racing").join("run");
    std::thread::scope(|scope| {
        for generation in 1..=4 {
            scope.spawn(move || (0..5).for_each(|_| save_generation(path, generation).unwrap()));
        }
    });
    assert!((1..=4).contains(&load_generation(path)));
}

#[test]
fn a_flipped_byte_or_a_cut_anywhere_is_detected() {
    let good = Run::started().saved(&folder("flipped").join("run"));
    let open =
        |bytes: Vec<u8>| TensorFile::from_bytes("run", bytes).and_then(|file| Checkpoint::open_from(&file));
    assert!(open(good.clone()).is_ok());
    for at in 0..good.len() {
        assert!(open(good[..at].to_vec()).is_err(), "cut at {at}");
        for flip in [0x01, 0xff] {
            let mut bad = good.clone();
            bad[at] ^= flip;
            assert!(open(bad).is_err(), "byte {at}");
        }
    }
    let mut bad = good.clone();
    bad[good.len() - 100] ^= 1;
    let weights_alone = Run::new(0).model.load_weights_from(&TensorFile::from_bytes("run", bad).unwrap());
    assert_eq!(error_message(weights_alone), "run: it is damaged: its checksum does not match its contents");
}

#[test]
fn a_newer_format_and_plain_weights_are_refused() {
    let path = folder("newer").join("run");
    NamedTensors::new().with_metadata("shapewise.checkpoint", "3").save_safetensors(&path).unwrap();
    assert!(matches!(Checkpoint::open(&path), Err(Error::NewerFormat { found: 3, newest: 2, .. })));
    assert!(matches!(Run::new(0).model.load_weights(&path), Err(Error::NewerFormat { .. })));
    Run::new(0).model.save_weights(&path).unwrap();
    assert_contains(&error_message(Checkpoint::open(&path)), &["run: it is no checkpoint", "load_weights"]);
}

#[test]
fn every_mismatch_is_listed_and_nothing_changes() {
    let (path, rng) = (folder("misfit").join("run"), &mut Rng::new(1));
    Run::started().saved(&path);
    let (checkpoint, mut optimizer) = (Checkpoint::open(&path).unwrap(), AdamW::new(0.5));
    let mut other = (
        Linear::<3, 4>::new(rng).without_bias(),
        LayerNorm::<Const<4>>::new(),
        Linear::<4, 4>::new(rng),
        Linear::<4, 3>::new(rng),
    );
    let before = weights(&other);
    let listed = [
        "missing: `2.weight`",
        "missing: `2.bias`",
        "unexpected: `0.bias`",
        "unexpected: `1.running_mean`",
        "misshapen: `3.weight` must be [3, 4], but is [2, 4]",
        "misshapen: `3.bias` must be [3], but is [2]",
    ];
    assert_contains(&error_message(other.load_weights(&path)), &listed);
    let message = error_message(checkpoint.restore(&mut other, &mut optimizer));
    assert_contains(&message, &listed);
    assert_contains(
        &message,
        &["misshapen: `shapewise.optimizer.3.bias.exp_avg`", "unexpected: `shapewise.random.2.stream`"],
    );
    assert_eq!((weights(&other), optimizer.steps(), optimizer.learning_rate()), (before, 0, 0.5));

    let mut model = Run::new(1).model;
    assert_contains(
        &error_message(checkpoint.restore(&mut model, &mut Sgd::new(0.1))),
        &["`adamw`, not of `sgd`"],
    );
    assert_eq!(weights(&model), weights(&Run::new(1).model));
}

/// The file was written once, by `Run::started().saved(..)`. It must never be written again.
#[test]
fn a_checkpoint_of_version_1_loads_whole() {
    let run = Run::restored(&fixture_file("checkpoint_v1.safetensors"));
    assert_eq!((run.progress.epoch, run.progress.batch, &run.progress.notes["corpus"][..]), (7, 3, "naïve"));
    assert_eq!((run.optimizer.steps(), run.optimizer.learning_rate()), (3, 0.03));
    // Later steps depend on the moments, the schedule and both kinds of randomness. CPUs differ in the last bits.
    let outcome = |run: Run| {
        let Run { model: (first, norm, _, last), .. } = run.steps(3);
        [values(&first.weight.tensor()), values(&norm.running_var.tensor()), values(&last.weight.tensor())]
            .concat()
    };
    assert_near("three steps on", &outcome(run), &outcome(Run::started()), 1e-5, 0.);
}
