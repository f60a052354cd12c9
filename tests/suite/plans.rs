//! What gets compiled and which kernels run, as the profile reports it.

use shapewise::Profile;
use shapewise::prelude::*;

use crate::common::*;

/// The names of the kernels that evaluating `outputs` runs, once for each call.
pub fn kernels(work: impl FnOnce() -> Result<()>) -> Vec<String> {
    let (result, profile) = Profile::record(work);
    result.unwrap();
    let mut names: Vec<String> =
        profile.kernels().iter().flat_map(|kernel| vec![kernel.name.clone(); kernel.calls]).collect();
    names.sort();
    names
}

fn data(sizes: &[usize]) -> DynTensor {
    normal(sizes, &mut Rng::new(0))
}

#[test]
fn views_run_no_kernel() {
    let x = data(&[6, 8]);
    let view = x.t().narrow::<0, Const<4>>(2).flip::<1>().unsqueeze::<0>().expand::<shape![5, 4, 6]>();
    assert_eq!(kernels(|| eval((&view, x.reshape::<shape![2, 24]>()))), [""; 0]);
}

#[test]
fn a_chain_with_its_reduction_is_one_kernel() {
    let (a, b, c) = (data(&[40, 50]), data(&[40, 50]), data(&[50]));
    let chain = || ((&a * &b + &c).tanh() * a.sigmoid() + &b * 0.5).sum::<-1>();
    assert_eq!(kernels(|| chain().eval()), ["loop 40x50 mul add tanh neg exp div sum"]);
    let unfused = on(Device::cpu().without_fusion(), &a);
    assert_eq!(kernels(|| (unfused.exp() + 1.).sum::<-1>().eval()).len(), 3);
}

#[test]
fn softmax_norms_and_their_gradients_are_one_kernel_each() -> Result<()> {
    let (x, dy, norm) = (data(&[40, 50]), data(&[40, 50]), LayerNorm::<Const<50>>::new());
    eval((norm.weight.tensor(), norm.bias.tensor()))?;
    let rms_norm = |x: &DynTensor| x * (x.square().mean_keep::<-1>() + 1e-5).rsqrt();
    for op in [
        &Tensor::softmax::<-1> as &dyn Fn(&DynTensor) -> DynTensor,
        &Tensor::log_softmax::<-1>,
        &|x| norm.forward(x),
        &rms_norm,
    ] {
        assert_eq!(kernels(|| op(&x).eval()).len(), 1);
        let backward = kernels(|| grad(&x, |x| (op(x) * &dy).sum_all()).eval());
        assert_eq!(backward.len(), 1, "{backward:?}");
    }
    Ok(())
}

#[test]
fn bias_activation_and_residual_join_the_matmul() {
    let (x, w, bias) = (data(&[3, 10, 20]), data(&[20, 20]), data(&[20]));
    assert_eq!(kernels(|| ((x.matmul(&w) + &bias).relu() + &x).eval()), ["matmul 30x20x20 add max"]);
}

#[test]
fn repeated_and_constant_work_is_done_once_or_never() {
    let (x, ones) = (data(&[20, 20]), Tensor::<shape![20]>::ones());
    assert_eq!(kernels(|| (x.matmul(&x) - x.matmul(&x)).eval()), ["matmul 20x20x20 sub"]);
    assert_eq!(kernels(|| (-(-&x) * ((&ones + &ones) / (&ones + &ones))).eval()), [""; 0]);
}

#[test]
fn einsum_contracts_in_the_cheapest_order() {
    let (a, b, c) =
        (Tensor::<shape![50, 2]>::ones(), Tensor::<shape![2, 60]>::ones(), Tensor::<shape![60, 3]>::ones());
    let products =
        |names: Vec<String>| names.into_iter().filter(|name| name.starts_with("matmul")).collect::<Vec<_>>();
    assert_eq!(
        products(kernels(|| einsum!("ij,jk,kl->il", &a, &b, &c).eval())),
        ["matmul 2x60x3", "matmul 50x2x3"]
    );
}

#[test]
fn a_convolution_is_one_kernel_after_its_input_has_its_channels_last() {
    let names = kernels(|| data(&[2, 3, 8, 8]).conv2d(&data(&[5, 3, 3, 3]), Window::<1>).eval());
    assert_eq!(names, ["conv 2x3x8x8 by 5x3x3x3 (implicit GEMM)", "loop 1x384"]);
}

#[test]
fn each_row_of_a_profile_names_the_lines_that_built_it() {
    let rng = &mut Rng::new(0);
    let layers = [(); 2].map(|()| Conv2d::<8, 8, 3, 1, 1>::new(rng));
    let x = data(&[1, 8, 5, 5]);
    let first = line!() + 2;
    let (_, grads) = value_and_grad(&layers, |layers| {
        let y = layers[0].forward(&x).relu();
        let y = layers[1].forward(&y);
        y.max_pool2d::<2, 2, 0>().sum_all()
    });
    let gradient = grads.get(&layers[0].weight).unwrap();
    let (result, profile) = Profile::record(|| gradient.eval());
    result.unwrap();
    assert!(profile.kernels().iter().all(|kernel| !kernel.sites.is_empty()), "{profile}");
    let lines = |start: &str| {
        let kernels = profile.kernels().into_iter().filter(|kernel| kernel.name.starts_with(start));
        let sites = kernels.flat_map(|kernel| &kernel.sites).filter(|site| site.file() == file!());
        sites.map(|site| site.line() - first).collect::<std::collections::BTreeSet<u32>>()
    };
    let expected = [
        ("conv ", &[0, 1][..]),
        ("conv_input_grad", &[1]),
        ("conv_weight_grad", &[0]),
        ("max_pool_grad", &[2]),
    ];
    for (start, expected) in expected {
        assert!(lines(start).iter().eq(expected), "{start}: {profile}");
    }
    assert_contains(&profile.to_string(), &[&format!("max_pool_grad 1x8x5x5, at {}:{}", file!(), first + 2)]);
}

#[test]
fn a_tensor_that_a_loop_carries_is_not_computed_from_the_start_each_time() -> Result<()> {
    let w = data(&[8, 8]);
    for step in [
        &|h: &DynTensor| h.matmul(&w).tanh(),
        &(|h: &DynTensor| h.tanh()) as &dyn Fn(&DynTensor) -> DynTensor,
    ] {
        let mut h = data(&[8, 8]);
        for _ in 0..50 {
            h = step(&h);
            h.sum_all().item()?;
            assert!(h.graph_text().lines().count() <= 3, "{}", h.graph_text());
        }
    }
    Ok(())
}

#[test]
fn slices_nest_to_any_depth() {
    let rest = (1..=100)
        .fold(Tensor::new([7f32]) * DynTensor::arange_sized(Sizes::any([102])), |rest, taken| {
            rest.narrow_sized::<0, _>(1, Seq::size(102 - taken))
        });
    assert_values(&rest, &[700., 707.]);
}

#[test]
fn the_profile_counts_work() {
    let (a, b) = (data(&[7, 11]), data(&[11, 13]));
    let (_, profile) = Profile::record(|| (0..3).try_for_each(|_| a.matmul(&b).eval()));
    let kernel = profile.kernels()[0];
    assert_eq!(
        (kernel.calls, kernel.flops, kernel.bytes),
        (3, 3. * 2. * 7. * 11. * 13., 3. * 4. * (77. + 143. + 91.))
    );
    assert!(
        profile.to_string().contains("matmul 7x11x13")
            && profile.plans_compiled >= 1
            && !kernel.time.is_zero()
    );
}

#[test]
fn the_gradient_of_a_loop_over_steps_moves_bytes_in_proportion_to_them() {
    let orders: [(&str, fn(usize) -> Vec<usize>); 3] = [
        ("one left out", |steps| (1..steps).collect()),
        ("both ways", |steps| (0..steps).chain((0..steps).rev()).collect()),
        ("every other", |steps| (0..steps).step_by(2).collect()),
    ];
    for (name, order) in orders {
        let bytes = |steps: usize| {
            let x = Param::new(data(&[steps, 16]));
            let recur = |x: &dyn Fn() -> DynTensor| {
                order(steps)
                    .into_iter()
                    .fold(data(&[16]), |state, t| (state + x().at::<0>(t)).tanh())
                    .sum_all()
            };
            let of_tensor = grad(x.tensor(), |x| recur(&|| x.clone()));
            let of_param = value_and_grad(&x, |x| recur(&|| x.tensor())).1.get(&x).unwrap();
            let (result, profile) = Profile::record(|| eval((&of_tensor, &of_param)));
            result.unwrap();
            profile.kernels().iter().map(|kernel| kernel.bytes).sum::<f64>()
        };
        let (short, long) = (bytes(30), bytes(300));
        assert!(long < 12. * short, "{name}: {short} bytes grew to {long}");
    }
}
