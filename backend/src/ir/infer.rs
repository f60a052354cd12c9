//! The shape and the element type of each op's result. Every node is built through this, and the verifier uses it too.

use super::{
    Attention, Cell, Composite, ConvPass, Convolution, DType, Dims, Elementwise, Op, Pool, ProductTypes,
};
use super::{PAGE, PagedInputs, PagedSizes, Pages, Slidings, View, count, winners};

#[derive(Clone, Debug)]
pub struct Type {
    pub shape: Dims,
    pub dtype: DType,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TypeRef<'a> {
    pub shape: &'a [usize],
    pub dtype: DType,
}

impl Type {
    pub fn as_ref(&self) -> TypeRef<'_> {
        TypeRef { shape: &self.shape, dtype: self.dtype }
    }
}

impl TypeRef<'_> {
    fn owned(self) -> Type {
        self.with_shape(Dims::from_slice(self.shape))
    }

    fn with_shape(self, shape: Dims) -> Type {
        Type { shape, dtype: self.dtype }
    }

    /// Whether the two shapes have `axis`, and differ on no other.
    fn matches_apart_from(self, other: Self, axis: usize) -> bool {
        let mut sizes = self.shape.iter().zip(other.shape).enumerate();
        self.shape.len() == other.shape.len()
            && axis < self.shape.len()
            && sizes.all(|(at, (own, theirs))| at == axis || own == theirs)
    }

    fn is_index(self) -> bool {
        !self.dtype.is_float() && self.dtype != DType::Bool
    }
}

type Inferred<T = Type> = Result<T, &'static str>;

const INPUTS: &str = "it has the wrong number of inputs";
const SHAPES: &str = "the shapes do not fit";
const DTYPES: &str = "the element types do not fit";

fn ensure(holds: bool, problem: &'static str) -> Inferred<()> {
    if holds { Ok(()) } else { Err(problem) }
}

fn exactly<'a, const N: usize>(inputs: &[TypeRef<'a>]) -> Inferred<[TypeRef<'a>; N]> {
    inputs.try_into().map_err(|_| INPUTS)
}

/// The shape that both broadcast to, by NumPy's rules.
pub fn broadcast_shapes(a: &[usize], b: &[usize]) -> Option<Dims> {
    let (long, short) = if a.len() < b.len() { (b, a) } else { (a, b) };
    let mut shape = Dims::from_slice(long);
    for (size, &other) in shape.iter_mut().rev().zip(short.iter().rev()) {
        if *size == 1 {
            *size = other;
        } else if other != 1 && other != *size {
            return None;
        }
    }
    Some(shape)
}

impl Op {
    /// The type of the result, or why the inputs do not fit.
    ///
    /// Where they do not decide it, as for a reshape or a cast, it must be `stated`. Whatever is stated is checked.
    pub fn infer(&self, inputs: &[TypeRef], stated: Option<TypeRef>) -> Inferred {
        let result = self.result(inputs, stated.ok_or("its type must be stated"))?;
        ensure(
            stated.is_none_or(|stated| stated == result.as_ref()),
            "it is not of the type that is stated",
        )?;
        Ok(result)
    }

    /// The type of one of a tuple's results.
    pub fn infer_output(&self, index: usize, inputs: &[TypeRef]) -> Inferred {
        if let Self::ForLoop(for_loop) = self {
            return for_loop.result_type(index).ok_or("there is no such result");
        }
        let mut result = self.infer(inputs, None)?;
        match (self, index) {
            (_, 0) | (Self::Composite(Composite::GeluLinear { .. }), 1) => {}
            (Self::Composite(Composite::Pool(Pool::Max, slidings)), 1)
                if slidings.taps() <= winners::MAX_TAPS =>
            {
                result.dtype = DType::U32;
            }
            (Self::Composite(Composite::Attention(options)), 1) => {
                result.dtype = options.types.accumulator;
                result.shape.pop();
                result.shape.push(2);
            }
            (Self::Composite(Composite::AttentionGrad(_)), 1 | 2) => {
                result.shape = inputs[Attention::GRAD_INPUTS + index].shape.into();
            }
            (Self::Composite(Composite::Recurrent(cell)), 1) => {
                result.shape[0] -= 1;
                result.shape[2] = result.shape[2] / cell.parts() * Cell::KEPT;
            }
            (Self::Composite(Composite::RecurrentGrad(_)), 1) => result.shape = inputs[2].shape[1..].into(),
            _ => return Err("there is no such result"),
        }
        Ok(result)
    }

    fn result(&self, inputs: &[TypeRef], stated: Inferred<TypeRef>) -> Inferred {
        let only = || exactly(inputs).map(|[x]| x);
        Ok(match *self {
            Self::Input(_) | Self::Const(_) | Self::Scalar | Self::Iota => {
                exactly::<0>(inputs)?;
                stated?.owned()
            }
            Self::Host => stated?.owned(),
            Self::Numerical(op) => super::numerical::infer(op, inputs).ok_or(SHAPES)?,
            Self::Output(_) => only().and(stated)?.owned(),
            Self::Map(op) => map(op, inputs, stated)?,
            Self::Reduce(_, ref axes) => reduced(only()?, axes)?,
            Self::View(ref view) => {
                ensure(is_view(view, only()?.shape, stated?.shape), SHAPES)?;
                only()?.with_shape(Dims::from_slice(stated?.shape))
            }
            Self::ViewAdjoint(ref view) => {
                ensure(is_view(view, stated?.shape, only()?.shape), SHAPES)?;
                only()?.with_shape(Dims::from_slice(stated?.shape))
            }
            Self::AddN => {
                let first = inputs.first().ok_or(INPUTS)?;
                ensure(inputs.iter().all(|term| term == first), "the terms differ")?;
                first.owned()
            }
            Self::Concat { axis } => {
                let first = *inputs.first().ok_or(INPUTS)?;
                ensure(inputs.iter().all(|&piece| first.matches_apart_from(piece, axis)), SHAPES)?;
                ensure(inputs.iter().all(|piece| piece.dtype == first.dtype), DTYPES)?;
                let mut joined = first.owned();
                joined.shape[axis] =
                    inputs.iter().fold(0, |size, piece| piece.shape[axis].saturating_add(size));
                joined
            }
            Self::Matmul(types) => {
                let [a, b] = exactly(inputs)?;
                let (batch, [rows, depth]) = matrices(a)?;
                let (other_batch, [other_depth, cols]) = matrices(b)?;
                ensure(batch == other_batch && depth == other_depth, SHAPES)?;
                product(batch.iter().copied().chain([rows, cols]).collect(), &[a, b], types)?
            }
            Self::Decode(encoding) => {
                ensure(only()?.dtype == DType::U8, DTYPES)?;
                Type { shape: encoding.decoded_shape(only()?.shape).ok_or(SHAPES)?, dtype: DType::F32 }
            }
            Self::Gather { axis } => {
                let [source, index] = exactly(inputs)?;
                ensure(source.matches_apart_from(index, axis), SHAPES)?;
                ensure(index.is_index(), DTYPES)?;
                source.with_shape(Dims::from_slice(index.shape))
            }
            Self::Scatter { axis, .. } => {
                let [base, index, values] = exactly(inputs)?;
                ensure(base.matches_apart_from(index, axis) && index.shape == values.shape, SHAPES)?;
                ensure(index.is_index() && base.dtype == values.dtype, DTYPES)?;
                base.owned()
            }
            Self::Overwrite { axis } => {
                let [base, values] = exactly(inputs)?;
                ensure(
                    base.matches_apart_from(values, axis) && values.shape[axis] <= base.shape[axis],
                    SHAPES,
                )?;
                ensure(base.dtype == values.dtype, DTYPES)?;
                base.owned()
            }
            Self::Recurrence => {
                let [factors, terms] = exactly(inputs)?;
                ensure(factors == terms && terms.shape.len() == 3, SHAPES)?;
                terms.owned()
            }
            Self::CumSum { axis } => along(only()?, &[axis])?,
            Self::ArgSort { axis, .. } => {
                let x = only()?;
                ensure(x.matches_apart_from(stated?, axis) && stated?.shape[axis] <= x.shape[axis], SHAPES)?;
                Type { shape: Dims::from_slice(stated?.shape), dtype: DType::U32 }
            }
            Self::Check(_) => {
                ensure(only()?.dtype == DType::Bool, DTYPES)?;
                only()?.owned()
            }
            Self::RequireFinite | Self::Alias | Self::Detach | Self::Fence | Self::Recompute => {
                only()?.owned()
            }
            Self::Composite(ref op) => composite(op, inputs)?,
            Self::ForLoop(ref for_loop) => for_loop.infer(inputs)?,
        })
    }
}

fn map(op: Elementwise, inputs: &[TypeRef], stated: Inferred<TypeRef>) -> Inferred {
    let dtype = match (op, inputs) {
        (Elementwise::Cast, [_]) => stated?.dtype,
        (Elementwise::Unary(_), [x]) => x.dtype,
        (Elementwise::Binary(op), [a, b]) => {
            ensure(a.dtype == b.dtype, DTYPES)?;
            if op.is_comparison() { DType::Bool } else { a.dtype }
        }
        (Elementwise::Select, [condition, yes, no]) => {
            ensure(condition.dtype == DType::Bool && yes.dtype == no.dtype, DTYPES)?;
            yes.dtype
        }
        _ => return Err(INPUTS),
    };
    let mut shape = Dims::from_slice(inputs[0].shape);
    for other in inputs[1..].iter().filter(|other| !other.shape.is_empty()) {
        shape = broadcast_shapes(&shape, other.shape).ok_or(SHAPES)?;
    }
    Ok(Type { shape, dtype })
}

/// The type of `x`, which must have `axes`.
fn along(x: TypeRef, axes: &[usize]) -> Inferred {
    let are_axes = axes.is_sorted_by(|a, b| a < b) && axes.last().is_none_or(|&last| last < x.shape.len());
    ensure(are_axes, "it lacks those axes").map(|()| x.owned())
}

fn reduced(x: TypeRef, axes: &[usize]) -> Inferred {
    let mut result = along(x, axes)?;
    axes.iter().for_each(|&axis| result.shape[axis] = 1);
    Ok(result)
}

/// Whether `view` can make the shape `to` of the shape `from`.
fn is_view(view: &View, from: &[usize], to: &[usize]) -> bool {
    let differ_only_on = |axis: usize, to: &[usize]| {
        from.len() == to.len() && axis < to.len() && (0..to.len()).all(|at| at == axis || from[at] == to[at])
    };
    match *view {
        View::Reshape => count(from) == count(to),
        View::Expand => broadcast_shapes(from, to).is_some_and(|both| both[..] == *to),
        View::Permute(ref order) => {
            let sizes = order.iter().map(|&axis| from.get(usize::from(axis)));
            order.len() == from.len()
                && (0..order.len()).all(|axis| order.contains(&(axis as u8)))
                && sizes.eq(to.iter().map(Some))
        }
        View::Slice { axis, .. } => differ_only_on(axis, to) && to[axis] <= from[axis],
        View::Narrow { axis, start } => {
            differ_only_on(axis, to) && start.saturating_add(to[axis]) <= from[axis]
        }
        View::Unfold { axis, step, dilation } => to.split_last().is_some_and(|(&size, to)| {
            differ_only_on(axis, to)
                && (size == 0 || to[axis] == 0 || (to[axis] - 1) * step + (size - 1) * dilation < from[axis])
        }),
    }
}

/// The leading axes, and the last two.
fn matrices(x: TypeRef<'_>) -> Inferred<(&[usize], [usize; 2])> {
    x.shape.split_last_chunk().map(|(batch, &matrix)| (batch, matrix)).ok_or(SHAPES)
}

fn product(shape: Dims, operands: &[TypeRef], types: ProductTypes) -> Inferred {
    let dtype = operands[0].dtype;
    ensure(dtype.is_float() && operands.iter().all(|operand| operand.dtype == dtype), DTYPES)?;
    ensure(dtype.wide() == types.accumulator && types.result.wide() == types.accumulator, DTYPES)?;
    Ok(Type { shape, dtype: types.result })
}

fn composite(op: &Composite, inputs: &[TypeRef]) -> Inferred {
    let only = || exactly(inputs).map(|[x]| x);
    Ok(match *op {
        Composite::Relu | Composite::Sigmoid | Composite::Softplus => only()?.owned(),
        Composite::Expm1 | Composite::GeluTanh | Composite::GeluGate | Composite::GeluSlope => {
            only()?.owned()
        }
        Composite::GeluLinear { transposed } | Composite::GeluLinearGrad { transposed } => {
            let (factors, rest) = inputs.split_at_checked(2).ok_or(INPUTS)?;
            let shape =
                Op::Composite(Composite::Linear { transposed, encoding: None }).infer(factors, None)?.shape;
            ensure(inputs.iter().all(|input| input.dtype == DType::BF16), DTYPES)?;
            let fits = match (op, rest) {
                (Composite::GeluLinear { .. }, []) => true,
                (Composite::GeluLinear { .. }, [bias]) => bias.shape == &shape[shape.len() - 1..],
                (_, [input]) => input.shape == &shape[..],
                _ => return Err(INPUTS),
            };
            ensure(fits, SHAPES)?;
            Type { shape, dtype: DType::BF16 }
        }
        Composite::Custom => inputs.first().ok_or(INPUTS)?.owned(),
        Composite::Softmax { axis } | Composite::LogSoftmax { axis } => along(only()?, &[axis])?,
        Composite::Standardize { ref axes, .. } => along(only()?, axes)?,
        Composite::InverseStd { ref axes, .. } => reduced(only()?, axes)?,
        Composite::BatchNorm { .. } => {
            let [x, vectors @ ..] = exactly::<5>(inputs)?;
            let per_channel = TypeRef { shape: x.shape.get(1..2).ok_or(SHAPES)?, dtype: x.dtype };
            ensure(vectors == [per_channel; 4], SHAPES)?;
            x.owned()
        }
        Composite::CrossEntropy => {
            let [logits, classes] = exactly(inputs)?;
            let losses = reduced(logits, &[logits.shape.len().saturating_sub(1)])?;
            ensure(classes == TypeRef { shape: &losses.shape, dtype: DType::U32 }, "the classes do not fit")?;
            losses
        }
        Composite::Attention(ref options) => attention(options, inputs)?,
        Composite::AttentionGrad(ref options) => {
            let (&[d_out, out, softmaxes], operands) = inputs.split_first_chunk().ok_or(INPUTS)?;
            let forward = Op::Composite(Composite::Attention(*options));
            ensure(forward.infer_output(0, operands)?.as_ref() == out && d_out == out, SHAPES)?;
            ensure(forward.infer_output(1, operands)?.as_ref() == softmaxes, SHAPES)?;
            out.with_shape(operands[0].shape.into())
        }
        Composite::PagedAttention(ref options) => paged_attention(options, inputs)?,
        Composite::WritePages(half) => {
            let [pages, rows, slots] = exactly(inputs)?;
            let (&[count, kv_heads, head_dim], Some(&all)) = (rows.shape, pages.shape.first()) else {
                return Err(SHAPES);
            };
            ensure(pages.shape == half.shape(all, kv_heads, head_dim) && slots.shape == [count], SHAPES)?;
            ensure(
                pages.dtype.wide() == DType::F32 && rows.dtype == DType::F32 && slots.dtype == DType::U32,
                DTYPES,
            )?;
            pages.owned()
        }
        Composite::Linear { transposed, encoding } => {
            let [x, weights] = exactly(inputs)?;
            let matrix = encoding.map_or(Ok(weights.owned()), |it| Op::Decode(it).infer(&[weights], None))?;
            ensure(x.dtype.wide() == DType::F32 && matrix.dtype.wide() == DType::F32, DTYPES)?;
            let (Some((&depth, rows)), &[first, second]) = (x.shape.split_last(), &matrix.shape[..]) else {
                return Err(SHAPES);
            };
            ensure(depth == if transposed { second } else { first }, SHAPES)?;
            let cols = if transposed { first } else { second };
            Type { shape: rows.iter().copied().chain([cols]).collect(), dtype: DType::F32 }
        }
        Composite::RoutedLinear { matrices, transposed, encoding } => {
            let [x, weights, index] = exactly(inputs)?;
            let stack = encoding.map_or(Ok(weights.owned()), |it| Op::Decode(it).infer(&[weights], None))?;
            ensure([x.dtype, stack.dtype].map(DType::wide) == [DType::F32; 2], DTYPES)?;
            ensure(index.dtype == DType::U32, DTYPES)?;
            let (&[rows, depth], &[stacked, k]) = (x.shape, &stack.shape[..]) else { return Err(SHAPES) };
            ensure(index.shape == [rows] && matrices > 0 && stacked.is_multiple_of(matrices), SHAPES)?;
            let [inner, cols] = if transposed { [k, stacked / matrices] } else { [stacked / matrices, k] };
            ensure(depth == inner, SHAPES)?;
            Type { shape: [rows, cols][..].into(), dtype: DType::F32 }
        }
        Composite::RoutedWeightGrad { matrices } => {
            let [dy, x, index] = exactly(inputs)?;
            ensure([dy.dtype, x.dtype].map(DType::wide) == [DType::F32; 2], DTYPES)?;
            ensure(index.dtype == DType::U32, DTYPES)?;
            let (&[rows, n], &[other_rows, k]) = (dy.shape, x.shape) else { return Err(SHAPES) };
            ensure(rows == other_rows && index.shape == [rows] && matrices > 0, SHAPES)?;
            Type { shape: [matrices.saturating_mul(n), k][..].into(), dtype: DType::F32 }
        }
        Composite::Convolution(pass, ref geometry, types) => {
            convolution(pass, geometry, exactly(inputs)?, types)?
        }
        Composite::Pool(_, ref slidings) => {
            let [batch, channels] = images(only()?, slidings, Slidings::input_shape)?;
            only()?.with_shape(slidings.output_shape(batch, channels))
        }
        Composite::PoolGrad(pool, ref slidings) => {
            let dy = match (pool, inputs) {
                (Pool::Average, &[dy]) => dy,
                (Pool::Max, &[dy, winners]) if winners == (TypeRef { dtype: DType::U32, ..dy }) => dy,
                _ => return Err(INPUTS),
            };
            let [batch, channels] = images(dy, slidings, Slidings::output_shape)?;
            dy.with_shape(slidings.input_shape(batch, channels))
        }
        Composite::Recurrent(cell) | Composite::RecurrentGrad(cell) => {
            recurrent(cell, matches!(op, Composite::RecurrentGrad(_)), exactly(inputs)?)?
        }
        Composite::GatherRows => rows_at(exactly(inputs)?)?,
        Composite::ScatterRows { .. } => {
            let [base, index, rows] = exactly(inputs)?;
            ensure(rows_at([base, index])?.as_ref() == rows, "the rows do not fit")?;
            base.owned()
        }
    })
}

fn recurrent(cell: Cell, is_gradient: bool, [weight, is_active, others @ ..]: [TypeRef; 5]) -> Inferred {
    let (&[rows, hidden], &[steps, batch]) = (weight.shape, is_active.shape) else { return Err(SHAPES) };
    let states = [steps + 1, batch, cell.parts() * hidden];
    let gates = [steps, batch, Cell::KEPT * hidden];
    let expected: [&[usize]; 3] = if is_gradient {
        [&states, &gates, &states]
    } else {
        [&[steps, batch, rows], &gates[2..], &states[1..]]
    };
    ensure(rows == cell.gates() * hidden && others.map(|x| x.shape) == expected, SHAPES)?;
    ensure(is_active.dtype == DType::Bool && others.iter().all(|x| x.dtype == weight.dtype), DTYPES)?;
    Ok(weight.with_shape(Dims::from_slice(if is_gradient { &gates } else { &states })))
}

fn rows_at([table, index]: [TypeRef; 2]) -> Inferred {
    let (&[_, width], &[rows]) = (table.shape, index.shape) else { return Err(SHAPES) };
    ensure(index.is_index(), DTYPES)?;
    Ok(table.with_shape(Dims::from_slice(&[rows, width])))
}

/// The first two sizes of `x`, whose others must be those that `shape` gives.
fn images(
    x: TypeRef,
    slidings: &Slidings,
    shape: fn(&Slidings, usize, usize) -> Dims,
) -> Inferred<[usize; 2]> {
    let &[first, second] = x.shape.first_chunk().ok_or(SHAPES)?;
    ensure(
        (1..=Slidings::MAX_AXES).contains(&slidings.0.len()),
        "it has too many axes of positions, or none",
    )?;
    ensure(shape(slidings, first, second)[..] == *x.shape, SHAPES).map(|()| [first, second])
}

fn convolution(
    pass: ConvPass,
    geometry: &Convolution,
    [a, b]: [TypeRef; 2],
    types: ProductTypes,
) -> Inferred {
    let &Convolution { ref slidings, groups } = geometry;
    let splits = |channels: usize| groups > 0 && channels.is_multiple_of(groups);
    let shape = match pass {
        ConvPass::Forward => {
            let [batch, inputs] = images(a, slidings, Slidings::input_shape)?;
            let [outputs, group_inputs] = images(b, slidings, Slidings::weight_shape)?;
            ensure(splits(outputs) && inputs == group_inputs * groups, SHAPES)?;
            slidings.output_shape(batch, outputs)
        }
        ConvPass::InputGrad => {
            let [batch, outputs] = images(a, slidings, Slidings::output_shape)?;
            let [filters, group_inputs] = images(b, slidings, Slidings::weight_shape)?;
            ensure(splits(outputs) && outputs == filters, SHAPES)?;
            slidings.input_shape(batch, group_inputs * groups)
        }
        ConvPass::WeightGrad => {
            let [batch, inputs] = images(a, slidings, Slidings::input_shape)?;
            let [other_batch, outputs] = images(b, slidings, Slidings::output_shape)?;
            ensure(splits(outputs) && splits(inputs) && batch == other_batch, SHAPES)?;
            slidings.weight_shape(outputs, inputs / groups)
        }
    };
    product(shape, &[a, b], types)
}

fn attention(options: &Attention, inputs: &[TypeRef]) -> Inferred {
    ensure(inputs.len() == options.input_count() && !options.has_sinks, INPUTS)?;
    let inputs = options.inputs(inputs.iter().copied());
    let (batch, [queries, width]) = matrices(inputs.q)?;
    let (_, [keys, value_width]) = matrices(inputs.v)?;
    let is = |x: TypeRef, matrix: [usize; 2]| matrices(x) == Ok((batch, matrix));
    ensure(is(inputs.k, [keys, width]) && is(inputs.v, [keys, value_width]), SHAPES)?;
    let optional = [
        (inputs.mask, [queries, keys], DType::Bool),
        (inputs.lengths, [1, 1], DType::U32),
        (inputs.documents, [queries, 2], DType::U32),
        (inputs.bias, [queries, keys], options.types.accumulator),
    ];
    for (input, matrix, dtype) in optional {
        ensure(input.is_none_or(|x| is(x, matrix) && x.dtype == dtype), "an option's input does not fit")?;
    }
    ensure(!options.has_documents || queries == keys, SHAPES)?;
    let word = TypeRef { shape: &[], dtype: DType::U32 };
    ensure(inputs.random_key.is_none_or(|halves| halves == [word; 2]), "the random key does not fit")?;
    let shape = batch.iter().copied().chain([queries, value_width]).collect();
    product(shape, &[inputs.q, inputs.k, inputs.v], options.types)
}

fn paged_attention(options: &Attention, inputs: &[TypeRef]) -> Inferred {
    ensure(inputs.iter().all(|input| count(input.shape) > 0), SHAPES)?;
    let inputs = PagedInputs::of(options, inputs.iter().copied()).ok_or(INPUTS)?;
    let PagedInputs { q, keys, values, table, sequences, lengths, sinks, bias } = inputs;
    let have_four_axes = [q, keys, values].iter().chain(&bias).all(|x| x.shape.len() == 4);
    ensure(have_four_axes && table.shape.len() == 2, SHAPES)?;
    let sizes = PagedSizes::of(&inputs, |input| input.shape);
    let PagedSizes { batch, queries, heads, kv_heads, pages, max_keys, .. } = sizes;
    ensure(keys.shape == Pages::Keys.shape(pages, kv_heads, sizes.head_dim), SHAPES)?;
    ensure(values.shape == Pages::Values.shape(pages, kv_heads, sizes.value_dim), SHAPES)?;
    ensure(heads.is_multiple_of(kv_heads) && sequences.shape == [batch] && lengths.shape == [batch], SHAPES)?;
    ensure(keys.dtype.wide() == DType::F32 && values.dtype == keys.dtype, DTYPES)?;
    ensure([table, sequences, lengths].iter().all(|x| x.dtype == DType::U32), DTYPES)?;
    let scores = TypeRef { shape: &[batch, heads, queries, max_keys], dtype: DType::F32 };
    let is_covered = max_keys <= sizes.table_width.saturating_mul(PAGE);
    ensure(is_covered && bias.is_none_or(|bias| bias == scores), "the bias does not fit")?;
    let by_head = TypeRef { shape: &[heads], dtype: DType::F32 };
    ensure(sinks.is_none_or(|sinks| sinks == by_head), "the sinks do not fit")?;
    let is_plain = !options.has_mask
        && !options.has_lengths
        && !options.has_documents
        && !options.is_padded
        && options.dropout.is_none();
    ensure(options.causal && is_plain && options.types.accumulator == DType::F32, "it lacks an option")?;
    product([batch, queries, heads, sizes.value_dim][..].into(), &[q], options.types)
}
