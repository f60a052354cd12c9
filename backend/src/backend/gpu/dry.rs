//! The driver of a dry run, which stands for a card with all of NVIDIA's libraries. It computes nothing and holds no values.

use std::cell::{Cell, RefCell};
use std::ffi::{CStr, c_void};
use std::ptr::null_mut;

use rustc_hash::FxHashMap;

use super::Address;
use super::cost::Card;
use super::driver::{Abilities, Compiler, Driver, Function, Grid, Owned};
use super::product::{Prepared, Product};
use crate::error::Result;

struct Dry {
    abilities: Abilities,
    free_bytes: Cell<u64>,
    next: Cell<Address>,
    blocks: RefCell<FxHashMap<Address, u64>>,
}

pub(super) fn open(card: &Card) -> (Box<dyn Driver>, Box<dyn Compiler>) {
    let driver = Dry {
        abilities: card.abilities,
        free_bytes: card.memory_bytes.into(),
        next: 0.into(),
        blocks: RefCell::default(),
    };
    (Box::new(driver), Box::new(NoCompiler))
}

fn no_handle() -> Result<Owned> {
    Owned::new(|_| Ok(()), |_| ())
}

impl Driver for Dry {
    fn enter(&self) -> Result<()> {
        Ok(())
    }

    fn stream(&self) -> *mut c_void {
        null_mut()
    }

    fn abilities(&self) -> Abilities {
        self.abilities
    }

    fn allocate(&self, bytes: usize) -> Result<Option<Address>> {
        let Some(left) = self.free_bytes.get().checked_sub(bytes as u64) else { return Ok(None) };
        self.free_bytes.set(left);
        let address = self.next.replace(self.next.get() + bytes as u64);
        self.blocks.borrow_mut().insert(address, bytes as u64);
        Ok(Some(address))
    }

    unsafe fn free(&self, address: Address) -> Result<()> {
        self.free_bytes.update(|free| free + self.blocks.borrow_mut().remove(&address).unwrap_or(0));
        Ok(())
    }

    unsafe fn upload(&self, _: &[u8], _: Address) -> Result<()> {
        Ok(())
    }

    unsafe fn download(&self, _: Address, to: *mut u8, bytes: usize) -> Result<()> {
        // SAFETY: the caller's.
        unsafe { to.write_bytes(0, bytes) };
        Ok(())
    }

    unsafe fn copy(&self, _: Address, _: Address, _: usize) -> Result<()> {
        Ok(())
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }

    unsafe fn load(&self, _: &[u8]) -> Result<Owned> {
        no_handle()
    }

    unsafe fn function(&self, _: &Owned, _: &CStr) -> Result<Function> {
        Ok(Function(null_mut()))
    }

    unsafe fn launch(&self, _: Function, _: Grid, _: *mut c_void) -> Result<()> {
        Ok(())
    }

    fn begin_recording(&self) -> Result<()> {
        Ok(())
    }

    fn end_recording(&self) -> Result<Owned> {
        no_handle()
    }

    unsafe fn replay(&self, _: &Owned) -> Result<()> {
        Ok(())
    }

    fn prepare(&self, product: &Product, _: bool) -> Result<Option<Box<dyn Prepared>>> {
        Ok(Some(Box::new(Library(match product {
            Product::Gemm(_) => "cuBLASLt",
            Product::Convolution(_) => "cuDNN",
            Product::Contraction(_) => "cuTENSOR",
        }))))
    }
}

struct Library(&'static str);

impl Prepared for Library {
    fn library(&self) -> &'static str {
        self.0
    }

    unsafe fn run(&mut self, _: &[Address]) -> Result<()> {
        Ok(())
    }
}

/// The cache still gets each source, for whoever wants to read it or to try a real compiler on it.
struct NoCompiler;

impl Compiler for NoCompiler {
    fn identity(&self) -> String {
        "a dry run".to_owned()
    }

    fn compile(&self, _: &CStr) -> Result<Vec<u8>> {
        Ok(Vec::new())
    }
}
