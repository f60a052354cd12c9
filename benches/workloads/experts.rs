//! The workloads of a mixture of experts and of `topk`.

use shapewise::prelude::*;

use crate::{Run, Setup, steps};

dim!(Experts, Chosen);

const TOKENS: usize = 2048;
const HIDDEN_SIZE: usize = 256;
const INTERMEDIATE_SIZE: usize = 512;
const LINE: usize = 1024;

type Tokens = Tensor<shape![{ TOKENS }, { HIDDEN_SIZE }]>;

/// `moe_train_eN` or `topk_N`.
pub fn workload(name: &str, setup: Setup) -> Option<Result<Run>> {
    if let Some(experts) = name.strip_prefix("moe_train_e") {
        let experts = experts.parse().ok().filter(|&experts| experts >= 2)?;
        return Some(train(Experts::size(experts), setup));
    }
    let chosen = name.strip_prefix("topk_")?.parse().ok().filter(|&chosen| chosen <= LINE)?;
    Some(top_k(Chosen::size(chosen), setup.device))
}

/// The tokens are a parameter, so that the step takes their gradient as it would for an earlier layer.
fn train(experts: Size<Experts>, setup: Setup) -> Result<Run> {
    let rng = &mut Rng::new(0);
    let layer: MixtureOfExperts<Const<HIDDEN_SIZE>, Const<INTERMEDIATE_SIZE>, Experts> =
        MixtureOfExperts::new_sized(Size::fixed(), Size::fixed(), experts, 2, rng).normalized();
    let model = (Param::new(Tokens::normal(rng)), layer);
    let target = Tokens::normal(rng).to_device(setup.device)?;
    steps(model, setup, AdamW::new(1e-4), target, |(tokens, layer), target| {
        let (y, routing) = Routing::record(|| layer.forward(&tokens.tensor()));
        mse_loss(&y, target) + routing.balance_loss() * 0.01
    })
}

fn top_k(chosen: Size<Chosen>, device: Device) -> Result<Run> {
    let x = Tensor::<shape![{ TOKENS }, { LINE }]>::normal(&mut Rng::new(0)).to_device(device)?;
    Ok(Box::new(move || grad(&x, |x| x.topk_sized::<1, _>(chosen).0.square().sum_all()).eval()))
}
