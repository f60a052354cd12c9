//! Training on batches in which not every label counts.

use std::f64::consts::LN_2;

use shapewise::prelude::*;

use crate::common::*;

const PAD: i64 = -100;

/// The logits of two classes, whatever the input.
type Bias = Param<shape![2]>;
type Labels = Tensor<shape![Batch, Seq], i64>;

fn batches<const LEN: usize>(sequences: &[[i64; LEN]], batch_size: usize) -> Batches<Labels> {
    Batches::new(Tensor::from_vec(sequences.concat(), [sequences.len(), LEN]).unwrap(), batch_size).unwrap()
}

fn logits(bias: &Bias, labels: &DynTensor<i64>) -> DynTensor {
    labels.cast::<f32>().unsqueeze::<2>() * 0. + bias.tensor().into_dyn()
}

fn loss(bias: &Bias, labels: &Labels) -> Tensor<()> {
    let labels = labels.clone().into_dyn();
    CrossEntropy::new().ignore_index(PAD).loss(&logits(bias, &labels), &labels)
}

fn count(labels: &Labels) -> Tensor<()> {
    labels.ne(PAD).cast::<f32>().sum_all()
}

fn share_of_ones(_: &Bias, labels: &Labels) -> Tensor<()> {
    labels.eq(1).cast::<f32>().sum_all() / count(labels)
}

#[track_caller]
fn assert_measures(history: &History, expected: &[(&str, f64)]) {
    for &(name, value) in expected {
        assert_near(name, &history.get(name).unwrap(), &[value], 1e-6, 0.);
    }
}

#[test]
fn a_batch_of_ignored_labels_is_left_out_of_every_measure() -> Result<()> {
    let batches = batches(&[[0], [1], [PAD], [PAD]], 2);
    let history = Trainer::new(&mut Param::new(Tensor::zeros()), &mut Sgd::new(0.), &batches)
        .validate_on(&batches)
        .metric("ones", share_of_ones)
        .metric("twice", |bias, labels| loss(bias, labels) * 2.)
        .metric("padding", |_, labels| labels.eq(PAD).cast::<f32>().mean_all())
        .metric("broken", |_, labels| count(labels) * f32::NAN)
        .verbosity(Verbosity::Silent)
        .fit(loss)?;
    assert_measures(&history, &[("loss", LN_2), ("validation_loss", LN_2), ("twice", 2. * LN_2)]);
    assert_measures(&history, &[("ones", 0.5), ("padding", 0.5), ("broken", f64::NAN)]);
    Ok(())
}

#[test]
fn the_loss_of_an_epoch_does_not_depend_on_the_batch_size() -> Result<()> {
    // The classes have the probabilities 1/4 and 3/4.
    let expected = (3. * 4f64.ln() + (4f64 / 3.).ln()) / 4.;
    for batch_size in 1..=3 {
        let batches = batches(&[[0, 0, 0], [1, PAD, PAD], [PAD; 3]], batch_size);
        let mut bias = Param::new(Tensor::new([0., 3f32.ln()]));
        let history = Trainer::new(&mut bias, &mut Sgd::new(0.), &batches)
            .validate_on(&batches)
            .verbosity(Verbosity::Silent)
            .fit(loss)?;
        assert_measures(&history, &[("loss", expected), ("validation_loss", expected)]);
    }
    Ok(())
}

/// One step on all the labels. Their mean gradient is `[1/2 - 3/4, 1/2 - 1/4]`.
fn assert_steps_as_on_one_batch(cluster: &Cluster, batch_size: usize) -> Result<()> {
    let batches = batches(&[[0, 0, 0], [1, PAD, PAD], [PAD; 3]], batch_size);
    let mut bias = Param::new(Tensor::zeros());
    // Unlike `CrossEntropy`, a mean of one's own has the gradient NaN where no label counts.
    let history = Trainer::new(&mut bias, &mut Sgd::new(1.), &batches)
        .cluster(cluster)
        .accumulate(3)
        .count_by(count)
        .validate_on(&batches)
        .metric("ones", share_of_ones)
        .verbosity(Verbosity::Silent)
        .fit(|bias, labels| loss(bias, labels) + bias.tensor().sum_all() * 0. / count(labels))?;
    assert_values(&bias.tensor(), &[0.25, -0.25]);
    let after = (3. * (-0.5f64).exp().ln_1p() + 0.5f64.exp().ln_1p()) / 4.;
    assert_measures(&history, &[("loss", LN_2), ("validation_loss", after), ("ones", 0.25)]);
    Ok(())
}

#[test]
fn accumulated_batches_are_weighted_by_their_counts() -> Result<()> {
    let alone = Cluster::join()?;
    (1..=3).try_for_each(|batch_size| assert_steps_as_on_one_batch(&alone, batch_size))
}

/// The same without `count_by`, for a loss that ignores labels and for one that weights them by class.
fn assert_steps_by_the_losss_own_count(cluster: &Cluster, batch_size: usize) -> Result<()> {
    fn by_class(bias: &Bias, labels: &Labels) -> Tensor<()> {
        let (labels, weights) = (labels.clone().into_dyn(), Tensor::new([0.25f32, 1.5]).into_dyn());
        CrossEntropy::new().ignore_index(PAD).weighted_loss(&logits(bias, &labels), &labels, &weights)
    }
    fn on_a_worker(bias: &Bias, labels: &Labels) -> Tensor<()> {
        std::thread::scope(|scope| scope.spawn(|| loss(bias, labels)).join().unwrap())
    }
    fn penalized(bias: &Bias, labels: &Labels) -> Tensor<()> {
        loss(bias, labels) + bias.tensor().square().sum_all()
    }
    // The zeros have 3/4 of the labels, and 1/3 of the weight.
    let cases: [(fn(&Bias, &Labels) -> Tensor<()>, f64); 4] =
        [(loss, 0.75 - 0.5), (on_a_worker, 0.75 - 0.5), (penalized, 0.75 - 0.5), (by_class, 1. / 3. - 0.5)];
    let batches = batches(&[[0, 0, 0], [1, PAD, PAD], [PAD; 3]], batch_size);
    for (loss, moved) in cases {
        for is_compiled in [false, true] {
            let (mut bias, mut optimizer) = (Param::new(Tensor::zeros()), Sgd::new(1.));
            let trainer = Trainer::new(&mut bias, &mut optimizer, &batches)
                .cluster(cluster)
                .accumulate(3)
                .verbosity(Verbosity::Silent);
            let history = if is_compiled { trainer.fit_compiled(loss) } else { trainer.fit(loss) }?;
            assert_values(&bias.tensor(), &[moved, -moved]);
            assert_measures(&history, &[("loss", LN_2)]);
        }
    }
    Ok(())
}

#[test]
fn accumulated_batches_are_weighted_by_the_labels_that_count() -> Result<()> {
    let alone = Cluster::join()?;
    (1..=3).try_for_each(|batch_size| assert_steps_by_the_losss_own_count(&alone, batch_size))?;
    let others: [fn(&Bias, &Labels) -> Tensor<()>; 3] = [
        |bias, labels| logits(bias, &labels.clone().into_dyn()).square().mean_all(),
        |bias, labels| loss(bias, &labels.eq(0).select(labels, PAD)),
        |bias, _| mse_loss(&bias.tensor(), &Tensor::new([1f32, 1.])),
    ];
    for other in others {
        let two_means =
            Trainer::new(&mut Param::new(Tensor::zeros()), &mut Sgd::new(1.), &batches(&[[0, 1], [1, 1]], 1))
                .accumulate(2)
                .verbosity(Verbosity::Silent)
                .fit(|bias, labels| loss(bias, labels) + other(bias, labels));
        assert_contains(&error_message(two_means), &["adds a mean over", "count_by"]);
    }
    Ok(())
}

#[cfg(feature = "mpi")]
#[test]
fn the_ranks_of_a_cluster_are_weighted_by_their_counts() -> Result<()> {
    if child_path().is_none() {
        let output = crate::cluster::mpirun(2, &child("", &folder("ranks_counts"))).output().unwrap();
        assert_eq!(crate::examples::stdout(output).matches("1 passed").count(), 2);
        return Ok(());
    }
    let cluster = Cluster::join()?;
    (1..=3).try_for_each(|batch_size| assert_steps_as_on_one_batch(&cluster, batch_size))?;
    (1..=3).try_for_each(|batch_size| assert_steps_by_the_losss_own_count(&cluster, batch_size))?;
    // In a loop of one's own, each rank has one example.
    let own = Labels::from_slice(&[[0, 0, 0], [1, PAD, PAD]][cluster.rank()], [1, 3])?;
    let (mut bias, mut optimizer) = (Param::new(Tensor::zeros()), Sgd::new(1.));
    let grads = cluster.average(&bias, value_and_grad(&bias, |bias| loss(bias, &own)).1, 1)?;
    assert_values(&grads.get(&bias).unwrap(), &[-0.25, 0.25]);
    shapewise::train::TrainStep::new(&mut bias, &mut optimizer, loss).call_on(&cluster, own, 1)?;
    assert_values(&bias.tensor(), &[0.25, -0.25]);
    // Without `count_by` too, a share in which nothing counts is left out.
    let history =
        Trainer::new(&mut Param::new(Tensor::zeros()), &mut Sgd::new(0.), &batches(&[[0], [PAD]], 2))
            .cluster(&cluster)
            .fit(loss)?;
    assert_measures(&history, &[("loss", LN_2)]);
    Ok(())
}

#[test]
fn no_step_is_taken_on_nothing_and_a_count_must_be_one() -> Result<()> {
    let batches = batches(&[[PAD], [0]], 1);
    let steps = |count: &dyn Fn(&Labels) -> Tensor<()>| {
        let mut optimizer = Sgd::new(1.);
        Trainer::new(&mut Param::new(Tensor::zeros()), &mut optimizer, &batches)
            .count_by(count)
            .verbosity(Verbosity::Silent)
            .fit(loss)
            .map(|_| optimizer.steps())
    };
    assert_eq!(steps(&count)?, 1);
    for wrong in [-1., 0.5, f32::NAN, f32::INFINITY] {
        assert_contains(&error_message(steps(&|_| Tensor::new(wrong))), &["`count_by`", "a whole number"]);
    }
    Ok(())
}
