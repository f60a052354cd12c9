//! Data-parallel training, under a real `mpirun` on this machine.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Output, Stdio};
use std::time::{Duration, Instant};

use shapewise::io::TensorFile;
use shapewise::prelude::*;
use shapewise::train::TrainStep;

use crate::common::*;
use crate::examples::{self, stdout};

const ON_THIS_MACHINE: &str = "--allow-run-as-root --oversubscribe --bind-to none --timeout 240 --mca btl self,vader \
    --mca btl_vader_single_copy_mechanism none --mca oob_tcp_if_include lo";

/// `program` on so many ranks.
pub fn mpirun(ranks: usize, program: &Command) -> Command {
    let mut command = Command::new("mpirun");
    command.args(ON_THIS_MACHINE.split_whitespace()).args(["-n", &ranks.to_string()]);
    command.arg(program.get_program()).args(program.get_args());
    command
        .envs(program.get_envs().filter_map(|(name, value)| Some((name, value?))))
        .env("RAYON_NUM_THREADS", "1");
    command
}

/// The running test again, on so many ranks, with `folder` as its `child_path`.
fn on_ranks(ranks: usize, folder: &Path) -> Output {
    mpirun(ranks, &child("", folder)).output().expect("mpirun is not installed")
}

/// The built example itself, since several of cargo would wait for each other.
pub fn tiny_lm(flags: &str, checkpoint: &Path) -> Command {
    stdout(examples::run("tiny_lm", &["--help"], &[]));
    let mut command =
        Command::new(std::env::current_exe().unwrap().parent().unwrap().with_file_name("examples/tiny_lm"));
    command
        .args(flags.split(' '))
        .args("--generate 1 --log-interval 1 --eval-batches 1 --checkpoint".split(' '))
        .arg(checkpoint);
    command
}

pub fn losses(printed: &str) -> Vec<f64> {
    printed.lines().filter_map(|line| line.split_once("loss ")?.1.parse().ok()).collect()
}

fn saved(path: &Path) -> Vec<f64> {
    let file = TensorFile::open(path).unwrap();
    file.entries()
        .iter()
        .flat_map(|entry| file.get::<Any, f64>(entry.name()).unwrap().to_vec().unwrap())
        .collect()
}

#[track_caller]
fn assert_identical(folder: &Path, name: &str, ranks: usize) {
    let bytes = |rank: usize| std::fs::read(folder.join(format!("{name}-{ranks}-{rank}"))).unwrap();
    assert!((1..ranks).all(|rank| bytes(rank) == bytes(0)), "{name} differs among {ranks} ranks");
}

fn save(model: &impl Module, folder: &Path, name: &str, cluster: &Cluster) -> Result<()> {
    model.save_weights(folder.join(format!("{name}-{}-{}", cluster.ranks(), cluster.rank())))
}

#[test]
fn tiny_lm_on_two_and_three_ranks_matches_one_process_and_resumes_on_others() {
    let folder = folder("ranks_tiny_lm");
    let run = |ranks, flags: &str, name: &str| {
        stdout(
            mpirun(ranks, &tiny_lm(&format!("--batch-size 5 --dropout 0 {flags}"), &folder.join(name)))
                .output()
                .unwrap(),
        )
    };
    let expected = losses(&run(1, "--steps 20", "one"));
    assert_eq!(expected.len(), 21);
    for ranks in [2, 3] {
        let printed = run(ranks, "--steps 20", &ranks.to_string());
        assert_eq!(printed.matches("parameters 1902976").count(), 1);
        assert_near("losses", &losses(&printed), &expected, 1e-4, 0.);
    }
    run(3, "--steps 2", "resumed");
    assert_near("resumed", &losses(&run(2, "--steps 5 --resume", "resumed"))[..3], &expected[2..5], 1e-4, 0.);
}

#[test]
fn tiny_lm_with_dropout_and_an_empty_share_resumes_bit_for_bit() {
    let folder = folder("ranks_resumed");
    for (flags, name) in [("--steps 4", "whole"), ("--steps 2", "halves"), ("--steps 4 --resume", "halves")] {
        stdout(mpirun(3, &tiny_lm(&format!("--batch-size 2 {flags}"), &folder.join(name))).output().unwrap());
    }
    assert!(std::fs::read(folder.join("whole")).unwrap() == std::fs::read(folder.join("halves")).unwrap());
}

#[test]
fn ranks_take_the_steps_of_one_process_and_hold_identical_weights() -> Result<()> {
    fn train(cluster: &Cluster, mut optimizer: Optimizer<impl UpdateRule>, is_compiled: bool) -> Result<Gpt> {
        let mut model = Gpt::new(0., cluster.rank() as u64);
        cluster.broadcast(&mut model)?;
        let batches = (0..20).map(|step| {
            let (share, (ids, next)) = (cluster.share(1 + step % 7), text(7, 9));
            let batch: (Ids, Ids) =
                [ids, next].map(|all| all.narrow_sized::<0, _>(share.start, Batch::size(share.len()))).into();
            (batch, share.len())
        });
        if is_compiled {
            let mut step = TrainStep::new(&mut model, &mut optimizer, Gpt::loss);
            for (batch, examples) in batches {
                step.call_on(cluster, batch, examples)?;
            }
        } else {
            for (batch, examples) in batches {
                let (_, grads) = value_and_grad(&model, |model| model.loss(&batch));
                let grads = cluster.average(&model, grads, examples)?;
                optimizer.step(&mut model, grads)?;
            }
        }
        Ok(model)
    }
    if let Some(folder) = child_path() {
        let cluster = Cluster::join()?;
        let shares = [&[(0, 7)][..], &[(0, 4), (4, 7)], &[(0, 3), (3, 5), (5, 7)]][cluster.ranks() - 1];
        assert_eq!((cluster.share(7).start, cluster.share(7).end), shares[cluster.rank()]);
        save(&train(&cluster, Sgd::new(0.1).clip_norm(1.), false)?, &folder, "sgd", &cluster)?;
        let model = train(&cluster, AdamW::new(1e-3), false)?;
        assert_eq!(weights(&train(&cluster, AdamW::new(1e-3), true)?), weights(&model));
        return save(&model, &folder, "adamw", &cluster);
    }
    let folder = folder("ranks_weights");
    for ranks in 1..=3 {
        stdout(on_ranks(ranks, &folder));
        ["sgd", "adamw"].into_iter().for_each(|name| assert_identical(&folder, name, ranks));
        assert_near(
            "weights",
            &saved(&folder.join(format!("sgd-{ranks}-0"))),
            &saved(&folder.join("sgd-1-0")),
            1e-5,
            0.,
        );
    }
    Ok(())
}

#[test]
fn a_trainer_shares_its_batches_and_only_rank_0_logs() -> Result<()> {
    if let Some(folder) = child_path() {
        let (cluster, rng) = (Cluster::join()?, &mut Rng::new(0));
        let x = Tensor::<_>::normal_sized(sizes![Batch::size(23), 2], rng);
        let batches = Batches::new((x.clone(), x.prod_keep::<-1>()), 7)?.shuffled(1);
        let (mut model, mut optimizer) =
            (Linear::<2, 1>::new(&mut Rng::new(cluster.rank() as u64)), Sgd::new(0.1));
        for epochs in [2, 3] {
            Trainer::new(&mut model, &mut optimizer, &batches)
                .cluster(&cluster)
                .epochs(epochs)
                .accumulate(2)
                .validate_on(&batches)
                .checkpoint(folder.join(format!("run-{}", cluster.ranks())), 1)
                .fit(|model, (x, y)| {
                    assert!(y.len() <= 7usize.div_ceil(cluster.ranks()));
                    mse_loss(&model.forward(x), y)
                })?;
        }
        return save(&model, &folder, "model", &cluster);
    }
    let folder = folder("ranks_trainer");
    let [alone, shared] = [1, 3].map(|ranks| {
        let printed = stdout(on_ranks(ranks, &folder));
        let epochs = printed
            .lines()
            .filter_map(|line| line.split_once("epoch "))
            .flat_map(|(_, line)| line.split(' '));
        epochs.filter_map(|word| word.parse().ok()).collect::<Vec<f64>>()
    });
    assert_eq!(alone.len(), 3 * 4);
    assert_near("measures", &shared, &alone, 1e-5, 0.);
    assert_identical(&folder, "model", 3);
    assert_near("weights", &saved(&folder.join("model-3-0")), &saved(&folder.join("model-1-0")), 1e-5, 0.);
    Ok(())
}

#[test]
fn a_hook_that_fails_on_one_rank_ends_the_run_on_all_and_loses_no_step() -> Result<()> {
    let mut w = Param::new(Tensor::new(0f32));
    let Some(folder) = child_path() else {
        let folder = folder("ranks_failing_hook");
        assert_eq!(stdout(on_ranks(2, &folder)).matches("1 passed").count(), 2);
        w.load_weights(folder.join("run"))?;
        assert_values(&w.tensor(), &[-3.0]);
        return Ok(());
    };
    let cluster = Cluster::join()?;
    let batches = Batches::new(Tensor::<shape![Batch]>::from_vec(vec![1.; 10], [10])?, 2)?;
    let outcome = Trainer::new(&mut w, &mut Sgd::new(1.0), &batches)
        .cluster(&cluster)
        .checkpoint(folder.join("run"), 100)
        .after_step(|state| match (cluster.rank(), state.steps()) {
            (1, 3) => Err(Error::custom("the disk is full")),
            _ => Ok(()),
        })
        .fit(|w, x| x.mean_all() * w.tensor());
    assert_contains(&error_message(outcome), &[["on another rank", "the disk is full"][cluster.rank()]]);
    Ok(())
}

#[test]
fn ranks_whose_optimizers_or_first_weights_differ_are_refused() -> Result<()> {
    if child_path().is_none() {
        assert_eq!(stdout(on_ranks(2, &folder("ranks_drift"))).matches("1 passed").count(), 2);
        return Ok(());
    }
    let cluster = Cluster::join()?;
    let optimizer = || Adam::new(0.1).betas(0.9, [0.999, 0.99][cluster.rank()]);
    let batches = Batches::new(Tensor::<shape![Batch]>::from_vec(vec![1., 2.], [2])?, 2)?;
    let fitted = Trainer::new(&mut Param::new(Tensor::new(1f32)), &mut optimizer(), &batches)
        .cluster(&cluster)
        .fit(|w, x| x.sum_all() * w.tensor());
    assert_contains(&error_message(fitted), &["same checkpoint and optimizer", "[0.9, 0.99]"]);

    // In a loop of one's own. Adam's first step does not depend on the betas.
    for (first, steps) in [(1., 3), (1. + cluster.rank() as f32, 0)] {
        let (mut w, mut optimizer) = (Param::new(Tensor::new(first)), optimizer());
        let trained = (0..10).try_for_each(|_| {
            let (_, grads) = value_and_grad(&w, |w| w.tensor().square());
            cluster.average(&w, grads, 1).and_then(|grads| optimizer.step(&mut w, grads))
        });
        assert_contains(&error_message(trained), &["rank 1 has other weights than rank 0"]);
        assert!(optimizer.steps() <= steps);
    }
    Ok(())
}

#[test]
fn quantized_weights_are_broadcast_as_they_are() -> Result<()> {
    if child_path().is_none() {
        assert_eq!(stdout(on_ranks(2, &folder("ranks_quantized"))).matches("1 passed").count(), 2);
        return Ok(());
    }
    let cluster = Cluster::join()?;
    let [mut model, mut first] =
        [cluster.rank() as u64, 0].map(|seed| Linear::<256, 4>::new(&mut Rng::new(seed)));
    model.set_precision(Precision::Q4K).and(first.set_precision(Precision::Q4K))?;
    cluster.broadcast(&mut model)?;
    assert_eq!(weights(&model), weights(&first));
    Ok(())
}

#[test]
fn ranks_agree_on_refusals_buffers_and_unused_weights_but_not_on_dropout() -> Result<()> {
    if child_path().is_none() {
        assert_eq!(stdout(on_ranks(2, &folder("ranks_agree"))).matches("1 passed").count(), 2);
        return Ok(());
    }
    let cluster = Cluster::join()?;
    let rank = cluster.rank() as f32;
    // The first is larger than a bucket, the second is used by rank 1 alone, and the third by none.
    let params = [9 << 20, 1, 1].map(|len| Param::new(DynTensor::full_sized(Sizes::any([len]), 1. + rank)));
    let mut model = (params, Buffer::new(Tensor::new([0f32])), Dropout::new(0.5, &mut Rng::new(0)));
    cluster.broadcast(&mut model)?;
    let mut optimizer = Sgd::new(1.).weight_decay(0.5);
    for poison in [if rank == 1. { f32::NAN } else { 0. }, 0.] {
        let (_, grads) = value_and_grad(&model, |(params, buffer, _)| {
            buffer.blend(&Tensor::new([4. + 4. * rank]), 0.5);
            let loss = params[0].tensor().sum_all() * (1. + rank + poison);
            if rank == 1. { loss + params[1].tensor().sum_all() } else { loss }
        });
        let grads = cluster.average(&model, grads, 1 + 2 * cluster.rank())?;
        let outcome = optimizer.step(&mut model, grads);
        assert_eq!(matches!(outcome, Err(Error::NonFiniteGradients { .. })), optimizer.steps() == 0);
    }
    let ends = |param: &Param<Any>| {
        [param.tensor().min_all().item().unwrap(), param.tensor().max_all().item().unwrap()]
    };
    assert_eq!((model.0.each_ref().map(ends), optimizer.steps()), ([[-1.25; 2], [-0.25; 2], [1.; 2]], 1));
    assert_eq!(model.1.tensor().to_vec()?, [3.5]);

    let kept = f64::from(model.2.forward(&Tensor::<shape![1000]>::arange()).sum_all().item()?);
    assert_ne!(cluster.mean(kept, 1)?, kept);
    assert_contains(
        &error_message(cluster.require_same("seed", rank)),
        &["same seed, but rank 0 has 0, and rank 1 has 1"],
    );
    let batches = Batches::new(Tensor::<shape![Batch]>::from_vec(vec![1., 2.], [2])?, 2)?
        .shuffled(cluster.rank() as u64);
    let fitted = Trainer::new(&mut model, &mut optimizer, &batches).cluster(&cluster).fit(|_, x| x.sum_all());
    assert_contains(&error_message(fitted), &["same data and settings", "with the seed 1"]);
    let (batches, mut optimizer) = (batches.shuffled(0), Sgd::new(1.).clip_norm(1. + f64::from(rank)));
    let fitted = Trainer::new(&mut model, &mut optimizer, &batches).cluster(&cluster).fit(|_, x| x.sum_all());
    assert_contains(&error_message(fitted), &["same checkpoint and optimizer", "clip_norm: Some(2.0)"]);
    assert_eq!([cluster.any(rank == 1.)?, cluster.any(false)?], [true, false]);
    Ok(())
}

#[track_caller]
fn failed(output: Output) -> String {
    let printed = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(!output.status.success() && !printed.contains("time limit"), "{printed}");
    printed
}

#[test]
fn ranks_with_different_models_are_refused_by_name() -> Result<()> {
    if child_path().is_some() {
        let cluster = Cluster::join()?;
        let mut model = Gpt::new(0., 0);
        model.head.bias.take_if(|_| cluster.rank() == 2);
        return cluster.broadcast(&mut model);
    }
    let printed = failed(on_ranks(3, &folder("ranks_models")));
    assert_contains(
        &printed,
        &["models differ: `head.bias` is f32 [11], trained on rank 0, but absent on rank 2"],
    );
    Ok(())
}

#[test]
fn a_rank_that_panics_fails_or_strays_ends_the_job() -> Result<()> {
    if let Some(how) = child_path() {
        let cluster = Cluster::join()?;
        match how.to_str().unwrap() {
            _ if cluster.rank() == 0 => {}
            "panics" => panic!("out of luck"),
            "fails" => return Err(Error::custom("no data")),
            "leaves" => return Ok(()),
            _ => return cluster.any(false).map(drop),
        }
        return cluster.mean(1., 1).map(drop);
    }
    for (how, message) in [
        ("panics", "out of luck"),
        ("fails", "no data"),
        ("leaves", "rank 1 has left the job"),
        ("strays", "is in another call"),
    ] {
        assert_contains(&failed(on_ranks(2, Path::new(how))), &[message]);
    }
    // Only rank 0 writes, so only it fails, and its reason must not be lost as the job ends.
    let unwritable = folder("ranks_unwritable");
    assert_contains(
        &failed(mpirun(2, &tiny_lm("--batch-size 2", &unwritable)).output().unwrap()),
        &["it is a folder"],
    );
    Ok(())
}

#[test]
fn ranks_that_see_different_checkpoints_are_refused() {
    let folder = folder("ranks_checkpoints");
    let paths = [0, 1].map(|steps| {
        let path = folder.join(steps.to_string());
        stdout(tiny_lm(&format!("--steps {steps}"), &path).output().unwrap());
        path
    });
    let [first, second] = paths.map(|path| tiny_lm("--steps 2 --batch-size 2 --resume", &path));
    let output =
        mpirun(1, &first).args([":", "-n", "1"]).arg(second.get_program()).args(second.get_args()).output();
    assert_contains(&failed(output.unwrap()), &["rank 0 has one of step 0, and rank 1 has one of step 1"]);
}

#[cfg(target_os = "linux")]
#[test]
fn a_rank_that_is_killed_ends_the_job_and_leaves_the_checkpoint_whole() -> Result<()> {
    for victim in 0..2 {
        let path = folder("ranks_killed").join("run");
        let mut job = mpirun(2, &tiny_lm("--batch-size 2 --checkpoint-interval 1", &path));
        let mut job = job.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let mut lines = BufReader::new(job.stdout.take().unwrap()).lines().map_while(Result::ok);
        assert!(lines.any(|line| line.starts_with("step 3 loss")));
        let ranks = std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", job.id())).unwrap();
        let kill = format!("kill -KILL {}", ranks.split(' ').nth(victim).unwrap());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
        let killed = Instant::now();
        lines.for_each(drop);
        // It takes about two seconds. The bound only tells that from waiting for mpirun's own time limit.
        assert!(!job.wait().unwrap().success() && killed.elapsed() < Duration::from_secs(20));
        assert!(Checkpoint::open(&path)?.progress().batch >= 2);
    }
    Ok(())
}
