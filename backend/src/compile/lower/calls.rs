//! Ops that become calls of a backend's routines, with their operands as those take them.

use smallvec::smallvec;

use super::order::{dense_in_order, memory_order};
use super::{Lowering, Operand, Results, without_broadcast};
use crate::compile::layers::FEW_ROWS;
use crate::compile::value::Kind;
use crate::ir::plan::{Access, Call, Routine};
use crate::ir::{Attention, Composite, ConvPass, Convolution, DType, Dims, Elementwise, Encoding, Instr};
use crate::ir::{Layout, ProductTypes, View, count};

impl Lowering {
    /// With one row-major result.
    pub(super) fn call(&mut self, routine: Routine, inputs: &[Access], instr: &Instr) -> Access {
        self.call_into(routine, inputs, [(Layout::dense(&instr.shape), instr.dtype)]).remove(0)
    }

    pub(super) fn call_into(
        &mut self,
        routine: Routine,
        inputs: &[Access],
        results: impl IntoIterator<Item = (Layout, DType)>,
    ) -> Results {
        let inputs = inputs.iter().map(|input| self.in_memory(input)).collect();
        let first = self.next_buffer();
        let mut outputs = Results::new();
        for (layout, dtype) in results {
            outputs.push(self.push(Kind::OutputOf(first), &layout.shape, dtype).with_layout(layout));
        }
        let call = Call { routine, inputs, outputs: outputs.to_vec(), origin: self.origin };
        self.lowered.values[first].kind = Kind::Call(call);
        outputs
    }

    /// The same values in the type that they are accumulated in, and in the same order.
    fn widened(&mut self, access: &Access) -> Access {
        let dtype = self.dtype(access);
        if !dtype.is_float() || dtype.wide() == dtype {
            return access.clone();
        }
        let distinct = without_broadcast(access);
        let order = memory_order(&distinct.layout);
        // Coalesced, so that a matrix and its transpose share one copy.
        let key = (distinct.with_layout(distinct.layout.permuted(&order).coalesced()), dtype.wide());
        let known = self.copies.get(&key).cloned();
        let wide = known.unwrap_or_else(|| {
            self.push(
                Kind::Map(Some(Elementwise::Cast), smallvec![key.0.clone()]),
                &key.0.layout.shape,
                key.1,
            )
        });
        self.copies.insert(key, wide.clone());
        wide.with_layout(dense_in_order(&distinct.layout.shape, &order).expand(&access.layout.shape))
    }

    /// Whether the target has a kernel for these operands as they are.
    fn takes_bf16(&self, operands: &[Access]) -> bool {
        self.target.bf16_kernels && operands.iter().all(|operand| self.dtype(operand) == DType::BF16)
    }

    /// `access` is one of `operands`.
    fn product_operand(&mut self, access: &Access, operands: &[Access]) -> Access {
        if self.target.half_products || self.takes_bf16(operands) {
            access.clone()
        } else {
            self.widened(access)
        }
    }

    /// The inputs of attention or of its gradient as the kernel takes them, and the type of what that gives.
    fn attention_inputs(&mut self, options: Attention, inputs: &[Access]) -> (Vec<Access>, DType) {
        if self.takes_bf16(&inputs[..1]) && options.types.result == DType::BF16 {
            return (inputs.to_vec(), DType::BF16);
        }
        (inputs.iter().map(|input| self.widened(input)).collect(), options.types.accumulator)
    }

    fn rounded(&mut self, sums: Access, types: ProductTypes) -> Access {
        if self.dtype(&sums) == types.result {
            return sums;
        }
        let shape = &sums.layout.shape;
        self.map(Elementwise::Cast, &[Operand { access: &sums, shape }], shape, types.result)
    }

    pub(super) fn matmul(&mut self, inputs: &[Access], shape: &[usize], types: ProductTypes) -> Access {
        let operands = [0, 1].map(|side| self.product_operand(&inputs[side], inputs));
        let result = (Layout::dense(shape), types.accumulator);
        let sums = self.call_into(Routine::Matmul(None), &operands, [result]).remove(0);
        self.rounded(sums, types)
    }

    /// `used` is the number of its results that are read.
    pub(super) fn composite(
        &mut self,
        op: &Composite,
        inputs: &[Access],
        instr: &Instr,
        used: usize,
    ) -> Results {
        smallvec![match *op {
            Composite::Attention(options) => return self.attention(options, inputs, &instr.shape, used),
            Composite::AttentionGrad(options) => return self.attention_gradients(options, inputs),
            Composite::PagedAttention(options) => self.paged_attention(options, inputs, instr),
            Composite::WritePages(half) => {
                let inputs = [0, 1, 2].map(|at| self.contiguous(&inputs[at]));
                self.call(Routine::WritePages(half), &inputs, instr)
            }
            Composite::Linear { transposed, encoding } =>
                self.linear(inputs, transposed, encoding, &instr.shape),
            Composite::GeluLinear { transposed } => {
                return self.gelu_linear(Routine::GeluMatmul, inputs, transposed, &instr.shape, used);
            }
            Composite::GeluLinearGrad { transposed } => {
                return self.gelu_linear(Routine::GeluMatmulGrad, inputs, transposed, &instr.shape, used);
            }
            Composite::RoutedLinear { transposed, encoding, .. } => {
                let x = self.routed_operand(&inputs[0]);
                let [weights, index] = [1, 2].map(|at| self.contiguous(&inputs[at]));
                let weights = self.without_gaps(&weights);
                let weights = self.weight_matrix(weights, transposed, encoding);
                self.call(Routine::RoutedLinear { transposed, encoding }, &[x, weights, index], instr)
            }
            Composite::RoutedWeightGrad { .. } => {
                let [dy, x] = [0, 1].map(|at| self.routed_operand(&inputs[at]));
                let index = self.contiguous(&inputs[2]);
                let left = dy.with_layout(dy.layout.permuted(&[1, 0]));
                self.call(Routine::RoutedWeightGrad, &[left, x, index], instr)
            }
            Composite::Convolution(pass, ref geometry, types) => {
                self.convolution(pass, geometry, inputs, &instr.shape, types)
            }
            Composite::Pool(pool, ref slidings) => {
                let dtypes = &[instr.dtype, DType::U32][..used];
                return self.on_images(Routine::Pool(pool, slidings.clone()), inputs, &instr.shape, dtypes);
            }
            Composite::PoolGrad(pool, ref slidings) => {
                let routine = Routine::PoolGrad(pool, slidings.clone());
                return self.on_images(routine, inputs, &instr.shape, &[instr.dtype]);
            }
            Composite::Recurrent(cell) => {
                let [steps, batch] = [0, 1].map(|axis| inputs[1].layout.shape[axis]);
                let gates = [if used > 1 { steps } else { 1 }, batch, inputs[3].layout.len()];
                return self.recurrent(Routine::Recurrent(cell), inputs, [&instr.shape, &gates]);
            }
            Composite::RecurrentGrad(cell) => {
                let state = &inputs[2].layout.shape[1..];
                return self.recurrent(Routine::RecurrentGrad(cell), inputs, [&instr.shape, state]);
            }
            Composite::GatherRows => self.call(Routine::GatherRows { site: instr.slot() }, inputs, instr),
            Composite::ScatterRows { add } => {
                self.call(Routine::ScatterRows { add, site: instr.slot() }, inputs, instr)
            }
            ref other => unreachable!("{other:?} has no kernel"),
        }]
    }

    fn recurrent(&mut self, routine: Routine, inputs: &[Access], results: [&[usize]; 2]) -> Results {
        let inputs: Vec<Access> = inputs.iter().map(|input| self.contiguous(input)).collect();
        self.call_into(routine, &inputs, results.map(|shape| (Layout::dense(shape), DType::F32)))
    }

    fn attention(&mut self, options: Attention, inputs: &[Access], shape: &[usize], used: usize) -> Results {
        let (inputs, dtype) = self.attention_inputs(options, inputs);
        // Laid out like the queries, so that merging the heads copies nothing.
        let out = with_rows_like(&inputs[0].layout, shape);
        let softmaxes = Layout::dense(&[&shape[..shape.len() - 1], &[2]].concat());
        let layouts = [(out, dtype), (softmaxes, options.types.accumulator)].into_iter().take(used);
        let mut results = self.call_into(Routine::Attention(options), &inputs, layouts);
        results[0] = self.rounded(results[0].clone(), options.types);
        results
    }

    fn paged_attention(&mut self, options: Attention, inputs: &[Access], instr: &Instr) -> Access {
        const TABLE: usize = 3;
        let (dense, bias) = inputs.split_at(inputs.len() - usize::from(options.has_bias));
        let table = &inputs[TABLE];
        let counts_up = matches!(self.lowered.values[table.buffer].kind, Kind::Iota)
            && table.is_whole(table.layout.len());
        let mut operands: Vec<Access> = dense.iter().map(|input| self.contiguous(input)).collect();
        operands.extend_from_slice(bias);
        let result = self.call(Routine::PagedAttention(options), &operands, instr);
        // Writing such a table out would cost every step as much as the cache has room for.
        if counts_up && let Kind::Call(call) = &mut self.lowered.values[result.buffer].kind {
            call.inputs[TABLE] = table.clone();
        }
        result
    }

    fn attention_gradients(&mut self, options: Attention, inputs: &[Access]) -> Results {
        let (inputs, dtype) = self.attention_inputs(options, inputs);
        let operands = &inputs[Attention::GRAD_INPUTS..][..3];
        let routine = Routine::AttentionGrad(options);
        let gradients = if self.fill_one_buffer(operands) {
            // Their gradients are about to be joined likewise, which then copies nothing.
            let inputs: Vec<Access> = inputs.iter().map(|input| self.in_memory(input)).collect();
            let buffer = self.next_buffer();
            let outputs: Vec<Access> =
                operands.iter().map(|operand| Access { buffer, ..operand.clone() }).collect();
            let call = Call { routine, inputs, outputs: outputs.clone(), origin: self.origin };
            self.push(Kind::Call(call), &[3 * operands[0].layout.len()], dtype);
            outputs.into()
        } else {
            let like = |x: &Access| (with_rows_like(&x.layout, &x.layout.shape), dtype);
            self.call_into(routine, &inputs, operands.iter().map(like))
        };
        gradients.into_iter().map(|gradient| self.rounded(gradient, options.types)).collect()
    }

    /// Whether they are equal parts of one buffer, with contiguous rows, that make up all of it in their order.
    fn fill_one_buffer(&self, parts: &[Access]) -> bool {
        let Access { buffer, layout, .. } = &parts[0];
        let step = parts[1].layout.offset;
        let is_in_place = |(at, part): (isize, &Access)| {
            part.buffer == *buffer
                && part.shifts.is_empty()
                && part.layout == Layout { offset: at * step, ..layout.clone() }
        };
        let all = Layout::from_axes(layout.axes().chain([(parts.len(), step)]), 0);
        (0..).zip(parts).all(is_in_place)
            && layout.innermost().1 == 1
            && all.permuted(&memory_order(&all)).is_contiguous()
    }

    /// Rows as the kernels of grouped matmuls take them.
    fn routed_operand(&mut self, rows: &Access) -> Access {
        let rows = if self.target.half_products { rows.clone() } else { self.widened(rows) };
        self.contiguous(&rows)
    }

    /// As the kernels for narrow weights need them.
    fn without_gaps(&mut self, weights: &Access) -> Access {
        let is_whole = self.lowered.is_aligned(weights) && !self.is_generated(weights);
        if is_whole || self.dtype(weights) == DType::F32 { weights.clone() } else { self.copy(weights) }
    }

    /// As the right operand of a product.
    fn weight_matrix(&mut self, mut weights: Access, transposed: bool, encoding: Option<Encoding>) -> Access {
        self.lowered.values[weights.buffer].is_weights = true;
        if let Some(values) = encoding.and_then(|encoding| encoding.decoded_shape(&weights.layout.shape)) {
            weights.layout = Layout::dense(&values);
        }
        if transposed {
            weights.layout = weights.layout.permuted(&[1, 0]);
        }
        weights
    }

    /// The two matrices that a linear layer with a result of `shape` multiplies.
    fn factors(
        &mut self,
        inputs: &[Access],
        transposed: bool,
        encoding: Option<Encoding>,
        shape: &[usize],
    ) -> [Access; 2] {
        let rows = count(&shape[..shape.len() - 1]);
        // A library takes some rows of stacked weights where they lie.
        let is_taken_in_place = self.target.half_products
            && rows > FEW_ROWS
            && encoding.is_none()
            && inputs[1].layout.is_contiguous();
        let weights = if is_taken_in_place { inputs[1].clone() } else { self.without_gaps(&inputs[1]) };
        let weights = self.weight_matrix(weights, transposed, encoding);
        let x = self.view(&inputs[0], &View::Reshape, &[rows, weights.layout.shape[0]], None);
        [self.product_operand(&x, inputs), weights]
    }

    fn linear(
        &mut self,
        inputs: &[Access],
        transposed: bool,
        encoding: Option<Encoding>,
        shape: &[usize],
    ) -> Access {
        let [x, weights] = self.factors(inputs, transposed, encoding, shape);
        let result = (Layout::dense(&[x.layout.shape[0], weights.layout.shape[1]]), DType::F32);
        Access::dense(self.call_into(Routine::Matmul(encoding), &[x, weights], [result])[0].buffer, shape)
    }

    fn gelu_linear(
        &mut self,
        routine: Routine,
        inputs: &[Access],
        transposed: bool,
        shape: &[usize],
        used: usize,
    ) -> Results {
        let [x, weights] = self.factors(inputs, transposed, None, shape);
        let result = (Layout::dense(&[x.layout.shape[0], weights.layout.shape[1]]), DType::BF16);
        let mut operands = vec![x, weights];
        operands.extend(inputs.get(2).map(|last| self.contiguous(last)));
        let results = self.call_into(routine, &operands, vec![result; used]);
        results.iter().map(|result| Access::dense(result.buffer, shape)).collect()
    }

    fn convolution(
        &mut self,
        pass: ConvPass,
        geometry: &Convolution,
        inputs: &[Access],
        shape: &[usize],
        types: ProductTypes,
    ) -> Access {
        let is_narrow = self.target.half_products && types.result == DType::BF16 && self.takes_bf16(inputs);
        let padded = if is_narrow { self.padded_first_layer(pass, geometry, inputs, shape) } else { None };
        let (geometry, inputs, whole) = match &padded {
            Some(padded) => (&padded.geometry, &padded.inputs[..], &padded.shape[..]),
            None => (geometry, inputs, shape),
        };
        let [first, second] =
            [0, 1].map(|side| if is_narrow { inputs[side].clone() } else { self.widened(&inputs[side]) });
        let is_of_filters = pass == ConvPass::WeightGrad;
        let first = self.images(&first);
        let second = if is_of_filters || self.target.filters_last {
            self.images(&second)
        } else {
            self.contiguous(&second)
        };
        let layout = if is_of_filters && !self.target.filters_last {
            Layout::dense(whole)
        } else {
            self.image_layout(whole)
        };
        let routine = Routine::Convolution(pass, geometry.clone());
        let dtype = if is_narrow { DType::BF16 } else { types.accumulator };
        let mut sums = self.call_into(routine, &[first, second], [(layout, dtype)]).remove(0);
        if is_of_filters {
            sums.layout.shape[1] = shape[1];
            // Or the weights would take on its order.
            sums = Access::dense(self.contiguous(&sums).buffer, shape);
        } else {
            self.reordered.insert(sums.buffer);
        }
        self.rounded(sums, types)
    }

    /// A call from images to images.
    fn on_images(
        &mut self,
        routine: Routine,
        inputs: &[Access],
        shape: &[usize],
        dtypes: &[DType],
    ) -> Results {
        let inputs: Vec<Access> = inputs.iter().map(|input| self.images(input)).collect();
        let layout = self.image_layout(shape);
        let results = self.call_into(routine, &inputs, dtypes.iter().map(|&dtype| (layout.clone(), dtype)));
        self.reordered.extend(results.iter().map(|result| result.buffer));
        results
    }

    pub(super) fn image_layout(&self, shape: &[usize]) -> Layout {
        if self.target.channels_last {
            dense_in_order(shape, &channels_last(shape.len()))
        } else {
            Layout::dense(shape)
        }
    }

    /// The same images as the target's routines read them.
    fn images(&mut self, images: &Access) -> Access {
        if !self.target.channels_last {
            return self.contiguous(images);
        }
        if images.layout.as_pixels().is_some() && !self.is_generated(images) {
            return images.clone();
        }
        let order = channels_last(images.layout.rank());
        let permuted = self.permuted(images, &order);
        let pixels = self.contiguous(&permuted);
        self.restored(&pixels, &order)
    }
}

fn channels_last(rank: usize) -> Dims {
    [0].into_iter().chain(2..rank).chain([1]).collect()
}

/// A layout of `shape` without gaps whose last axis is innermost, and whose others nest as in `model`.
fn with_rows_like(model: &Layout, shape: &[usize]) -> Layout {
    let last = shape.len() - 1;
    let mut order =
        if model.is_broadcast() { (0..last).collect() } else { memory_order(&model.leading(last)) };
    order.push(last);
    dense_in_order(shape, &order)
}
