//! The GPU backend. One generator and one runtime serve both vendors, who differ only in a `Driver` and a `Compiler`.
//!
//! All work of a GPU goes to one stream, so memory can be handed on as soon as its last use is queued.

mod cache;
#[cfg(any(feature = "cuda", feature = "hip"))]
mod contraction;
mod cost;
#[cfg(feature = "cuda")]
mod cuda;
mod driver;
mod dry;
mod executable;
mod fallback;
mod for_loop;
#[cfg(any(feature = "cuda", feature = "hip"))]
mod foreign;
mod frame;
mod generate;
#[cfg(feature = "hip")]
mod hip;
mod kept_casts;
mod memory;
mod product;
mod profiling;
mod table;
mod warning;

use std::fmt;
use std::sync::{Mutex, MutexGuard, PoisonError};

use cost::{CARDS, Card};
#[cfg(feature = "cuda")]
pub(super) use cuda::Nccl;
use driver::{Compiler, Driver, Function, Owned};
pub(super) use executable::Executable;
pub(super) use kept_casts::KeptCasts;
use memory::Pool;
pub(super) use memory::{Mark, Memory};

use crate::error::{Error, Result};
use crate::ir::{Composite, ConvPass, Costs, DType, Steps, Target};

pub(super) const TARGET: Target = Target {
    optimize: true,
    has_kernel,
    half_products: true,
    bf16_kernels: true,
    shares_launches: true,
    channels_last: true,
    filters_last: true,
    has_own_memory: true,
    // Each size takes seconds to compile, and a short step takes as long as a longer one.
    steps: Steps {
        tokens: &[1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048],
        max_padding: 256,
        max_shared_prompt: 32,
        max_logit_rows: 256,
        max_rows_with_head: 64,
    },
    costs: Costs {
        // Within a kernel, a kept value goes through registers or shared memory. Between two, it always goes through
        // the card's memory, and a card does about 20 operations in the time that it moves a byte.
        cache_trip: 4,
        memory_trip: 160,
        // A thread has 255 registers.
        max_steps: 160,
        max_arrays: 20,
        max_accumulators: 4,
        // Loops that take turns on a row get one block for it.
        max_row: 1 << 17,
        is_memory_bound: true,
    },
};

/// Each element of a gradient tries every tap. Past these, too many of those would be in vain.
const MOST_PHASES: usize = 16;
const MOST_POOLED: usize = 64;

fn has_kernel(op: &Composite, dtype: DType) -> bool {
    match op {
        Composite::Linear { .. }
        | Composite::RoutedLinear { .. }
        | Composite::RoutedWeightGrad { .. }
        | Composite::WritePages(_)
        | Composite::PagedAttention(_) => true,
        Composite::GeluLinear { .. } | Composite::GeluLinearGrad { .. } => true,
        Composite::Convolution(ConvPass::InputGrad, geometry, _)
            if geometry.slidings.phases() > MOST_PHASES =>
        {
            false
        }
        Composite::PoolGrad(_, slidings) if slidings.taps() > MOST_POOLED => false,
        Composite::Convolution(..) | Composite::Attention(_) | Composite::AttentionGrad(_) => {
            dtype.wide() == DType::F32
        }
        Composite::Recurrent(_) | Composite::RecurrentGrad(_) => dtype == DType::F32,
        Composite::Pool(..) | Composite::PoolGrad(..) => matches!(dtype, DType::F32 | DType::BF16),
        _ => false,
    }
}

/// In a GPU's memory.
type Address = u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Vendor {
    Cuda,
    Hip,
    /// Its numbers are those of `CARDS`.
    Dry,
}

impl fmt::Display for Vendor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Cuda => "cuda",
            Self::Hip => "hip",
            Self::Dry => "dry",
        })
    }
}

/// A GPU that has been opened.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Gpu {
    vendor: Vendor,
    number: u16,
}

impl fmt::Display for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.dry_card() {
            Some(card) => write!(f, "{}:{}", self.vendor, card.name),
            None => write!(f, "{}:{}", self.vendor, self.number),
        }
    }
}

/// What the process keeps of a GPU until it ends.
struct Context {
    gpu: Gpu,
    driver: Mutex<Box<dyn Driver>>,
    compiler: Box<dyn Compiler>,
    pool: Pool,
    /// The kernel `set_parameters`, and its module.
    setter: Mutex<(Function, Owned)>,
}

fn lock<T: ?Sized>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

static CONTEXTS: Mutex<Vec<&Context>> = Mutex::new(Vec::new());

impl Gpu {
    pub fn open(vendor: Vendor, number: usize) -> Result<Self> {
        Self::open_and_count(vendor, number, &mut 0)
    }

    /// The GPU of a rank's number on its machine. A launcher may show each rank only its own, which then has the number 0.
    /// It sets `visible` to the number of GPUs, if it gets as far as counting them.
    pub fn of_rank(vendor: Vendor, rank: usize, visible: &mut i32) -> Result<Self> {
        match Self::open_and_count(vendor, rank, visible) {
            Err(_) if rank > 0 && *visible == 1 => Self::open(vendor, 0),
            opened => opened,
        }
    }

    #[allow(unused_variables, reason = "it depends on the features")]
    fn open_and_count(vendor: Vendor, number: usize, visible: &mut i32) -> Result<Self> {
        let mut contexts = lock(&CONTEXTS);
        let mut known = contexts.iter().map(|context| context.gpu);
        if let Some(gpu) = known.find(|gpu| (gpu.vendor, gpu.number.into()) == (vendor, number)) {
            return Ok(gpu);
        }
        let opened: Result<(Box<dyn Driver>, Box<dyn Compiler>)> = match vendor {
            #[cfg(feature = "cuda")]
            Vendor::Cuda => cuda::open(number, visible),
            #[cfg(feature = "hip")]
            Vendor::Hip => hip::open(number, visible),
            Vendor::Dry => Ok(dry::open(&CARDS[number])),
            #[allow(unreachable_patterns, reason = "it depends on the features")]
            _ => Err(Error::device(format!("this program was built without shapewise's feature `{vendor}`"))),
        };
        // So that a compiler that is too old or too new for this GPU shows now, and `Device::best` passes it over.
        let tried = opened.and_then(|(driver, compiler)| {
            let binary = cache::compiled(&*compiler, &generate::parameter_setter())?;
            // SAFETY: the binary is from this GPU's compiler, and opening has entered the driver.
            let setter = unsafe {
                let module = driver.load(&binary)?;
                (driver.function(&module, c"set_parameters")?, module)
            };
            Ok((driver, compiler, setter))
        });
        let (driver, compiler, setter) =
            tried.map_err(|error| Error::device(format!("cannot use {vendor}:{number}: {error}")))?;
        let gpu = Self { vendor, number: number as u16 };
        contexts.push(Box::leak(Box::new(Context {
            gpu,
            driver: Mutex::new(driver),
            compiler,
            pool: Pool::default(),
            setter: Mutex::new(setter),
        })));
        Ok(gpu)
    }

    pub fn dry(card: &str) -> Result<Self> {
        let known = || CARDS.map(|card| card.name).join(", ");
        let unknown = || Error::device(format!("a dry run knows no card `{card}`; choose from {}", known()));
        Self::open(Vendor::Dry, CARDS.iter().position(|known| known.name == card).ok_or_else(unknown)?)
    }

    pub fn is_dry(self) -> bool {
        self.vendor == Vendor::Dry
    }

    fn dry_card(self) -> Option<&'static Card> {
        self.is_dry().then(|| &CARDS[usize::from(self.number)])
    }

    fn context(self) -> &'static Context {
        lock(&CONTEXTS).iter().find(|context| context.gpu == self).expect("only `open` makes a GPU")
    }

    pub fn allocate(self, bytes: usize) -> Result<Memory> {
        Memory::new(self.context(), bytes)
    }

    /// On other GPUs than Hopper, cuBLASLt is known to apply GELU in a slow pass of its own.
    pub fn has_gelu_epilogues(self) -> Result<bool> {
        Ok(self.context().enter()?.abilities().capability == 90)
    }

    pub fn synchronize(self) -> Result<()> {
        self.context().enter()?.synchronize()
    }

    pub fn release_spare(self) {
        // A GPU that has failed says so at its next use.
        let _ = memory::release_spare(self.context());
    }
}

/// The one kernel of `binary`, with its module.
///
/// # Safety
/// `binary` is from this GPU's compiler.
unsafe fn load_kernel(driver: &dyn Driver, context: &Context, binary: &[u8]) -> Result<(Function, Owned)> {
    // SAFETY: the caller's.
    unsafe {
        let module = memory::with_room(driver, context, || driver.load(binary))?;
        Ok((driver.function(&module, generate::KERNEL_NAME)?, module))
    }
}

impl Context {
    /// The driver, for this thread alone.
    fn enter(&self) -> Result<MutexGuard<'_, Box<dyn Driver>>> {
        let driver = lock(&self.driver);
        driver.enter().map(|()| driver)
    }
}
