//! Convolutions, pools and upsampling, of 1 to 3 axes.

use std::borrow::Cow;

use super::support::{Positive, add_each, channels, finished, plugin, settings, size};
use crate::error::{Error, Result};
use crate::network::{LayerContext, LayerPlugin, Table};
use crate::nn::{Convolution, DynWindow, GlobalAvgPool2d, Init, PoolLayer, Upsample2d};
use crate::shape::{Dim, Dyn, KernelWindow, Rule, Shape, Sizes, Transpose, Window};
use crate::{Resampling, shape};

type Line = shape![Dyn];
type Plane = shape![Dyn, Dyn];
type Volume = shape![Dyn, Dyn, Dyn];

settings! {
    ConvSettings {
        inputs: Option<usize>, outputs: Positive, kernel: Positive, stride: Option<usize>, padding: Option<u16>,
        dilation: Option<usize>, groups: Option<Positive>, output_padding: Option<u16>, bias: Option<bool>, init: Option<Init>
    }
    PoolSettings { kernel: usize, stride: Option<usize>, padding: Option<u8>, ceil_mode: Option<bool> }
    UpsampleSettings { mode: Option<UpsampleMode> }
}

#[derive(serde::Deserialize)]
#[serde(rename_all = "snake_case")]
enum UpsampleMode {
    Nearest,
    Bilinear,
    BilinearCorners,
}

/// [`Transpose`] with an output padding that a config gives.
#[derive(Clone, Copy, Debug, Default)]
struct DynTranspose {
    window: DynWindow,
    output_padding: usize,
}

impl KernelWindow for DynTranspose {
    const RULES: &'static [Rule] = <Transpose<Window>>::RULES;
    type Out<D: Dim, K: Dim> = Dyn;
    type Earlier = Self;
    type Filters<I: Dim, O: Dim, G: Dim> = <Transpose<Window> as KernelWindow>::Filters<I, O, G>;

    fn rules(&self) -> Cow<'static, [Rule]> {
        vec![Rule::Transposed(self.window.0, self.output_padding)].into()
    }
}

/// The same size along each axis of `K`. It fails unless the examples have channels and as many axes.
fn kernel<K: Shape>(side: usize, context: &LayerContext) -> Result<Sizes<K>> {
    let (axes, _) = K::AXES.listed();
    channels(context, axes)?;
    Ok(Sizes::trusted(&vec![side; axes]))
}

impl ConvSettings {
    fn window(&self) -> DynWindow {
        DynWindow::new(self.stride.unwrap_or(1), self.padding.unwrap_or(0).into(), self.dilation.unwrap_or(1))
    }

    fn build<K: Shape, W: KernelWindow>(
        &self,
        window: W,
        context: &mut LayerContext,
    ) -> Result<Convolution<Dyn, Dyn, K, W, Dyn>> {
        let kernel = kernel(self.kernel.get(), context)?;
        let inputs = Dyn::size(self.inputs.unwrap_or(context.input[0]));
        let groups = Dyn::size(self.groups.map_or(1, Positive::get));
        let layer =
            Convolution::new_sized(inputs, size(self.outputs), kernel, groups, context.rng).window(window);
        finished!(layer, self, context)
    }
}

fn conv<K: Shape>(
    settings: ConvSettings,
    context: &mut LayerContext,
) -> Result<Convolution<Dyn, Dyn, K, DynWindow, Dyn>> {
    if settings.output_padding.is_some() {
        return Err(Error::invalid_input("only a transposed convolution has an `output_padding`"));
    }
    settings.build(settings.window(), context)
}

fn conv_transpose<K: Shape>(
    settings: ConvSettings,
    context: &mut LayerContext,
) -> Result<Convolution<Dyn, Dyn, K, DynTranspose, Dyn>> {
    let output_padding = settings.output_padding.unwrap_or(0).into();
    settings.build(DynTranspose { window: settings.window(), output_padding }, context)
}

fn pool<K: Shape, const IS_MAX: bool>(
    settings: PoolSettings,
    context: &mut LayerContext,
) -> Result<PoolLayer<K, DynWindow, IS_MAX>> {
    let mut window =
        DynWindow::new(settings.stride.unwrap_or(settings.kernel), settings.padding.unwrap_or(0).into(), 1);
    if settings.ceil_mode == Some(true) {
        window = window.ceil();
    }
    Ok(PoolLayer::new_sized(kernel(settings.kernel, context)?, window))
}

fn upsample2d(settings: UpsampleSettings, context: &mut LayerContext) -> Result<Upsample2d> {
    channels(context, 2)?;
    Ok(Upsample2d(match settings.mode {
        None | Some(UpsampleMode::Nearest) => Resampling::Nearest,
        Some(UpsampleMode::Bilinear) => Resampling::Bilinear,
        Some(UpsampleMode::BilinearCorners) => Resampling::BilinearCorners,
    }))
}

pub(super) fn add_all(layers: &mut Table<LayerPlugin>) -> Result<()> {
    let all = vec![
        ("conv1d", plugin(conv::<Line>)),
        ("conv2d", plugin(conv::<Plane>)),
        ("conv3d", plugin(conv::<Volume>)),
        ("conv_transpose1d", plugin(conv_transpose::<Line>)),
        ("conv_transpose2d", plugin(conv_transpose::<Plane>)),
        ("conv_transpose3d", plugin(conv_transpose::<Volume>)),
        ("max_pool1d", plugin(pool::<Line, true>)),
        ("max_pool2d", plugin(pool::<Plane, true>)),
        ("max_pool3d", plugin(pool::<Volume, true>)),
        ("avg_pool1d", plugin(pool::<Line, false>)),
        ("avg_pool2d", plugin(pool::<Plane, false>)),
        ("avg_pool3d", plugin(pool::<Volume, false>)),
        ("global_avg_pool2d", plugin(|(), at| channels(at, 2).map(|_| GlobalAvgPool2d))),
        ("upsample2d", plugin(upsample2d)),
    ];
    add_each(layers, all)
}
