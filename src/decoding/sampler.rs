//! Chooses tokens where their logits lie, so that a GPU sends the host one number for each and not a vocabulary.
//!
//! The formula here is [`Sampling::choose`] in tensor ops. It takes the same random number, and so gives the same token up to
//! rounding. A request that needs more than this formula has its logits sent to the host.

use super::{Logits, Sampling, Tokens};
use crate::DynTensor;
use crate::backend::{Array, Device, Download};
use crate::error::{Error, Result};
use crate::graph::Node;
use crate::ir::{DType, Reduction};
use crate::memory::try_zeros;
use crate::nn::{DecodeStep, State};
use crate::tensor::on_no_device;

/// One sequence's logits, among those of its pass.
#[derive(Clone)]
pub(super) struct LogitsRow {
    /// `[rows, 1, vocabulary]`, evaluated.
    pub all: Logits,
    pub row: usize,
}

impl LogitsRow {
    pub fn on_host(&self) -> Result<Array> {
        self.all.node().resident()?.rows(self.row, 1).on_host()
    }
}

/// A token that is to be chosen.
pub(super) struct Choice<'a> {
    pub logits: &'a LogitsRow,
    pub sampling: &'a Sampling,
    /// The tokens that the repetition penalty acts on, and those that may not come.
    pub penalized: &'a [u32],
    pub banned: Vec<u32>,
    pub uniform: f64,
}

impl Choice<'_> {
    fn has_marks(&self) -> bool {
        !self.penalized.is_empty() || !self.banned.is_empty()
    }
}

/// How much of the formula a sampling needs.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Method {
    Greedy,
    /// A draw among all tokens in their own order.
    Unsorted,
    /// A draw among the likeliest.
    Sorted,
}

const METHODS: [Method; 3] = [Method::Greedy, Method::Unsorted, Method::Sorted];

impl Method {
    fn of(choice: &Choice) -> Self {
        if choice.sampling.has_cutoffs(choice.logits.all.node().shape()[2]) {
            Self::Sorted
        } else if choice.sampling.temperature == 0.0 && !choice.has_marks() {
            Self::Greedy
        } else {
            Self::Unsorted
        }
    }
}

/// Choices that one evaluation makes.
struct Run<'a> {
    method: Method,
    logits: &'a Logits,
    choices: Vec<&'a Choice<'a>>,
}

impl Run<'_> {
    /// Forks may share a row of logits, but each needs the row's settings to itself.
    fn takes(&self, method: Method, choice: &Choice) -> bool {
        self.method == method
            && self.logits.node().id() == choice.logits.all.node().id()
            && self.choices.iter().all(|other| other.logits.row != choice.logits.row)
    }
}

/// The columns of a row's settings.
const PENALTY: usize = 0;
const TEMPERATURE: usize = 1;
const TOP_K: usize = 2;
const TOP_P: usize = 3;
const MIN_P: usize = 4;
const UNIFORM: usize = 5;
const SETTINGS: usize = 6;

/// What a token's mark says. Any other has 0.
const PENALIZED: u8 = 1;
const BANNED: u8 = 2;

/// The logits, and unless the method is greedy, the settings `[rows, SETTINGS]` and the marks `[rows, vocabulary]`.
type Inputs = (Logits, Vec<(DynTensor<f64>, DynTensor<u8>)>);

/// For the host `[rows, 2]`, the token and the highest logit, and for the next pass the tokens alone.
type Outputs = (DynTensor<f64>, Tokens);

/// Choices that the device has been asked to make.
pub(super) struct Chosen {
    /// For each evaluation.
    results: Vec<Download>,
    /// For each choice, its evaluation and its row there.
    places: Vec<[usize; 2]>,
    /// The tokens as they lie on the device, if the choices are the first rows of one tensor of logits, in order.
    pub tokens: Option<Tokens>,
}

impl Chosen {
    /// It does not wait for what has been queued since.
    pub fn wait(self) -> Result<Vec<Result<u32>>> {
        let results: Vec<Array> = self.results.into_iter().map(Download::on_host).collect::<Result<_>>()?;
        let token = |[run, row]: [usize; 2]| {
            let (token, peak) = (results[run].get::<f64>(2 * row), results[run].get::<f64>(2 * row + 1));
            if peak.is_finite() { Ok(token as u32) } else { Err(Error::non_finite_logits(peak as f32)) }
        };
        Ok(self.places.into_iter().map(token).collect())
    }
}

pub(super) struct Sampler {
    device: Device,
    /// For each method.
    steps: [DecodeStep<'static, Vec<State>, Inputs, Outputs>; 3],
    /// Takes each row's token from those of the method whose number it is given.
    merge: DecodeStep<'static, Vec<State>, (Vec<Tokens>, DynTensor<u8>), Tokens>,
    /// Marks of 0 on the device, for the most rows that have come up.
    no_marks: Option<Array>,
}

impl Sampler {
    pub fn new(device: Device) -> Self {
        let step = |method| {
            DecodeStep::new(move |_: &mut Vec<State>, inputs: &Inputs| {
                let [token, peak] = formula(method, inputs);
                let both = Node::concat(&[&token.cast(DType::F64), &peak.cast(DType::F64)], 1);
                (DynTensor::wrap(both), Tokens::wrap(token))
            })
        };
        let merge =
            DecodeStep::new(|_: &mut Vec<State>, (tokens, methods): &(Vec<Tokens>, DynTensor<u8>)| {
                let later = methods.node().eq(1.0).select(tokens[1].node(), tokens[2].node());
                Tokens::wrap(methods.node().eq(0.0).select(tokens[0].node(), &later))
            });
        Self { device, steps: METHODS.map(step), merge, no_marks: None }
    }

    pub fn warm_up(&mut self, logits: &Logits) -> Result<()> {
        if self.device.target().has_own_memory {
            let mut tokens = Vec::new();
            for method in METHODS {
                tokens.push((method, self.run(method, logits, &[])?.1));
            }
            self.merged(&tokens, &[])?;
        }
        Ok(())
    }

    /// It runs once for each tensor of logits and each method among the choices.
    pub fn choose(&mut self, choices: &[Choice]) -> Result<Chosen> {
        let mut runs = Vec::<Run>::new();
        let mut places = Vec::new();
        for choice in choices {
            let method = Method::of(choice);
            let at = runs.iter().position(|run| run.takes(method, choice)).unwrap_or(runs.len());
            if at == runs.len() {
                runs.push(Run { method, logits: &choice.logits.all, choices: Vec::new() });
            }
            runs[at].choices.push(choice);
            places.push([at, choice.logits.row]);
        }
        let (mut results, mut tokens) = (Vec::new(), Vec::new());
        for run in &runs {
            let (result, own) = self.run(run.method, run.logits, &run.choices)?;
            results.push(result);
            tokens.push((run.method, own));
        }
        let are_in_order = places.iter().enumerate().all(|(at, &[_, row])| row == at)
            && runs.iter().all(|run| run.logits.node().id() == runs[0].logits.node().id());
        let tokens = match tokens.len() {
            2.. if are_in_order => Some(self.merged(&tokens, &places)?),
            _ => tokens.pop().filter(|_| are_in_order).map(|(_, tokens)| tokens),
        };
        Ok(Chosen { results, places, tokens })
    }

    /// The tokens of several methods as one tensor.
    fn merged(&mut self, tokens: &[(Method, Tokens)], places: &[[usize; 2]]) -> Result<Tokens> {
        let (first, any) = &tokens[0];
        let rows = any.node().shape()[0];
        let mut methods = vec![*first as u8; rows];
        places.iter().for_each(|&[run, row]| methods[row] = tokens[run].0 as u8);
        let of = |method| tokens.iter().find(|(own, _)| *own == method).map_or(any, |(_, own)| own).clone();
        self.merge.call(&mut Vec::new(), (METHODS.map(of).to_vec(), on_no_device(methods, &[rows, 1])))
    }

    fn run(&mut self, method: Method, logits: &Logits, choices: &[&Choice]) -> Result<(Download, Tokens)> {
        let mut others = Vec::new();
        if method != Method::Greedy {
            let (rows, vocabulary) = (logits.node().shape()[0], logits.node().shape()[2]);
            others.push((settings(rows, choices), self.marks([rows, vocabulary], choices)?));
        }
        let (both, tokens) = self.steps[method as usize].call(&mut Vec::new(), (logits, others))?;
        Ok((both.node().resident()?.for_later()?, tokens))
    }

    fn marks(&mut self, [rows, vocabulary]: [usize; 2], choices: &[&Choice]) -> Result<DynTensor<u8>> {
        if !choices.iter().any(|choice| choice.has_marks()) {
            let zeros = match self.no_marks.take().filter(|zeros| zeros.layout().shape[0] >= rows) {
                Some(zeros) => zeros,
                None => self
                    .device
                    .hold(Array::from_vec(try_zeros::<u8>(rows * vocabulary)?, &[rows, vocabulary]))?,
            };
            self.no_marks = Some(zeros.clone());
            return Ok(DynTensor::wrap(Node::from_array(zeros.rows(0, rows), Some(self.device))));
        }
        let mut marks = try_zeros::<u8>(rows * vocabulary)?;
        for Choice { logits, penalized, banned, .. } in choices {
            let row = &mut marks[logits.row * vocabulary..][..vocabulary];
            let penalized = penalized.iter().map(|&token| (token, PENALIZED));
            for (token, mark) in penalized.chain(banned.iter().map(|&token| (token, BANNED))) {
                if let Some(entry) = row.get_mut(token as usize) {
                    *entry = mark;
                }
            }
        }
        Ok(on_no_device(marks, &[rows, vocabulary]))
    }
}

fn settings(rows: usize, choices: &[&Choice]) -> DynTensor<f64> {
    let mut all = vec![1.0; rows * SETTINGS];
    for Choice { logits, sampling, uniform, .. } in choices {
        let row = &mut all[logits.row * SETTINGS..][..SETTINGS];
        row[PENALTY] = sampling.repetition_penalty;
        row[TEMPERATURE] = sampling.temperature;
        row[TOP_K] = sampling.top_k as f64;
        row[TOP_P] = sampling.top_p;
        row[MIN_P] = sampling.min_p;
        // The first of the highest logits is the greedy choice.
        row[UNIFORM] = if sampling.temperature == 0.0 { 0.0 } else { *uniform };
    }
    on_no_device(all, &[rows, SETTINGS])
}

/// The token and the highest logit, each `[rows, 1]`.
fn formula(method: Method, (logits, others): &Inputs) -> [Node; 2] {
    let mut logits = logits.node().squeeze(&[1]);
    let Some((settings, marks)) = others.first() else {
        return [logits.position_of(Reduction::Max, &[1]), logits.reduce(Reduction::Max, &[1])];
    };
    let setting = |column: usize| settings.node().fixed_narrow(1, column, 1);
    let penalty = setting(PENALTY).cast(DType::F32);
    let penalized = logits.lt(0.0).select(&logits.mul(&penalty), &logits.div(&penalty));
    logits = marks.node().eq(f64::from(PENALIZED)).select(&penalized, &logits);
    logits = logits.except_where(&marks.node().eq(f64::from(BANNED)), f64::NEG_INFINITY);
    let peak = logits.reduce(Reduction::Max, &[1]);

    let ranks = logits.positions(1);
    let mut tokens = ranks.clone();
    if method == Method::Sorted {
        [logits, tokens] = logits.sorted(1, true, logits.shape()[1]);
    }
    let gaps = logits.sub(&peak).cast(DType::F64);
    // At a temperature of 0, the highest would be 0 / 0.
    let mut weights = gaps.div(setting(TEMPERATURE)).except_where(&gaps.eq(0.0), 0.0).exp();
    let count = |holds: Node| holds.cast(DType::U32).sum(&[1]);
    if method == Method::Sorted {
        weights = weights.only_where(&ranks.cast(DType::F64).lt(setting(TOP_K)), 0.0);
    }
    let sums = running_sums(&weights);
    let mut last = Node::constant((logits.shape()[1] - 1) as f64, &[], DType::U32);
    if method == Method::Sorted {
        let total = sums.reduce(Reduction::Max, &[1]);
        let above_floor = count(setting(MIN_P).le(&weights)).max(1.0);
        last = count(sums.lt(total.mul(setting(TOP_P)))).min(above_floor.sub(1.0));
    }
    let kept = sums.only_where(&ranks.le(&last), 0.0).reduce(Reduction::Max, &[1]);
    let rank = count(sums.le(kept.mul(setting(UNIFORM)))).min(&last);
    [tokens.only_where(&ranks.eq(rank), 0.0).sum(&[1]), peak]
}

/// Along the rows of a matrix, in two levels, since a GPU gives each line of a `cumsum` only one warp.
fn running_sums(x: &Node) -> Node {
    const BLOCK: usize = 256;
    let (rows, len) = (x.shape()[0], x.shape()[1]);
    let zero = Node::constant(0.0, &[], x.dtype());
    let blocks =
        x.pad(1, 0, len.next_multiple_of(BLOCK) - len, &zero).reshape(&[rows, len.div_ceil(BLOCK), BLOCK]);
    let within = blocks.cumsum(2);
    let before = within.fixed_narrow(2, BLOCK - 1, 1).cumsum(1).pad(1, 1, 0, &zero).fixed_narrow(
        1,
        0,
        blocks.shape()[1],
    );
    within.add(before).regroup(1..3, &[len.next_multiple_of(BLOCK)]).fixed_narrow(1, 0, len)
}
