//! Element types other than f32, and ways to make and read tensors.

use shapewise::prelude::*;
use shapewise::{Element, Number};

use crate::common::*;

/// Long enough for the vector code and its tail.
fn long<T: Element>(device: Device, values: &[T]) -> DynTensor<T> {
    on(device, &vector(&values.repeat(7)))
}

macro_rules! integer_tests {
    ($($name:ident: $type:ty),*) => {$(
        #[test]
        fn $name() -> Result<()> {
            let samples: [$type; 6] = [0, 1, 7, <$type>::MAX, <$type>::MIN, <$type>::MAX / 2 + 3];
            let (left, right): (Vec<_>, Vec<_>) = samples.iter().flat_map(|&a| samples.map(|b| (a, b))).unzip();
            let each = |f: fn($type, $type) -> $type| left.iter().zip(&right).map(|(&a, &b)| f(a, b)).collect::<Vec<_>>();
            for device in devices() {
                let (a, b) = (on(device, &vector(&left)), on(device, &vector(&right)));
                assert_eq!((&a + &b).to_vec()?, each(<$type>::wrapping_add));
                assert_eq!((&a - &b).to_vec()?, each(<$type>::wrapping_sub));
                assert_eq!((&a * &b).maximum(&b).to_vec()?, each(|a, b| a.wrapping_mul(b).max(b)));
                assert_eq!((&a / &b).to_vec()?, each(|a, b| if b == 0 { 0 } else { a.wrapping_div(b) }));
                assert_eq!((-&a).minimum(5 - &b).to_vec()?, each(|a, b| a.wrapping_neg().min((5 as $type).wrapping_sub(b))));
                assert_eq!((a.lt(&b) ^ a.ne(7)).select(&a, a.ge(&b).cast()).to_vec()?, each(|a, b| if (a < b) ^ (a != 7) { a } else { (a >= b).into() }));
                // Totals of 64 bits wrap, as PyTorch's do.
                let wrapped = left.iter().fold(0 as $type, |sum, &x| sum.wrapping_add(x));
                assert_eq!(a.sum_all().item().ok(), (<$type>::BITS == 64).then_some(wrapped));
                assert_eq!(b.narrow::<0, Const<3>>(0).cumsum::<0>().to_vec()?, [0, 1, 8]);
                assert_eq!((a.max_all().item()?, a.min_all().item()?, a.argmax_all().item()?), (<$type>::MAX, <$type>::MIN, 18));
                let mut sorted = right.clone();
                sorted.sort_unstable();
                assert_eq!(b.sort::<0>().0.to_vec()?, sorted);
                assert_eq!(a.cast::<f32>().to_vec()?, left.iter().map(|&x| x as f32).collect::<Vec<_>>());
                assert_eq!(a.cast::<i32>().cast::<u8>().to_vec()?, left.iter().map(|&x| x as u8).collect::<Vec<_>>());
                let floats = [-1e30, -1.9, -0.0, 2.9, 300.0, 1e30, f32::NAN];
                assert_eq!(long(device, &floats).cast::<$type>().to_vec()?, floats.map(|x| x as $type).repeat(7));
            }
            Ok(())
        }
    )*};
}
integer_tests!(u8_is_rusts: u8, u32_is_rusts: u32, u64_is_rusts: u64, i32_is_rusts: i32, i64_is_rusts: i64);

/// Each way to total `values` gives `sum` or `product`, or where that is `None`, an error that names the type and the line.
fn assert_totals<T: Number>(values: &[T], sum: Option<T>, product: Option<T>) {
    let name = T::DTYPE.to_string();
    for device in devices() {
        let x = on(device, &vector(values));
        let rows = x.unsqueeze::<0>().expand_sized(Sizes::any([2, values.len()]));
        let first = DynTensor::<u32>::zeros_sized(Sizes::any([values.len()]));
        let zero = DynTensor::<T>::zeros_sized(Sizes::any([1]));
        let sums = [
            x.sum_all().into_dyn(),
            rows.sum_keep::<1>(),
            shapewise::vmap(&rows, |row| row.sum_all()).into_dyn(),
            x.cumsum::<0>(),
            zero.scatter_add::<0, _>(&first, &x),
            zero.scatter_add_rows(&first, &x),
            zero.index_add::<0, _>(&first, &x),
        ];
        let products = [x.prod_all().into_dyn(), rows.prod::<1>()];
        for (at, (total, expected)) in
            sums.iter().map(|x| (x, sum)).chain(products.iter().map(|x| (x, product))).enumerate()
        {
            let last = total.to_vec().map(|totals| totals.last().copied());
            match expected {
                Some(_) => assert_eq!(last.unwrap(), expected, "total {at} of {values:?} on {device}"),
                None => assert_contains(&error_message(last), &["overflows", &name, "elements.rs"]),
            }
        }
    }
}

#[test]
fn a_total_that_overflows_a_narrow_integer_is_an_error() {
    assert_totals(&[200u8, 55], Some(255), None);
    assert_totals(&[200u8, 56, 0], None, Some(0));
    assert_totals(&[15u8, 17], Some(32), Some(255));
    // Both wrap to 0 in any integer.
    assert_totals(&[128u8; 10], None, None);
    assert_totals(&[u32::MAX, 1], None, Some(u32::MAX));
    assert_totals(&[65536u32, 65536], Some(131_072), None);
    assert_totals(&[i32::MIN, -1], None, None);
    assert_totals(&[i32::MIN, 1], Some(i32::MIN + 1), Some(i32::MIN));
    // On the way to 0, the product is too large even for an f64.
    let alternating = [[i32::MAX, -i32::MAX].repeat(20), vec![0]].concat();
    assert_totals(&alternating, Some(0), Some(0));
}

#[test]
fn counts_do_not_wrap() -> Result<()> {
    for device in devices() {
        let mask = on(device, &vector(&[true; 256]));
        assert_contains(&error_message(mask.cast::<u8>().sum_all().item()), &["overflows u8"]);
        assert_contains(&error_message(mask.cast::<u8>().cumsum::<0>().eval()), &["overflows u8"]);
        assert_eq!(mask.narrow::<0, Const<255>>(0).cast::<u8>().sum_all().item()?, 255);
        // No count of so few can overflow, so nothing is spent on a check.
        let count = mask.cast::<u32>().sum_all();
        assert!(!count.graph_text().contains("f64"));
        assert_eq!(count.item()?, 256);
    }
    assert_eq!(Tensor::<shape![256], u8>::arange().max_all().item()?, 255);
    assert_contains(&panic_message(Tensor::<shape![257], u8>::arange), &["arange", "256 does not fit u8"]);
    Ok(())
}

macro_rules! half_tests {
    ($($name:ident: $type:ty),*) => {$(
        #[test]
        fn $name() -> Result<()> {
            let rng = &mut Rng::new(0);
            let [a, b] = [(); 2].map(|()| (0..70).map(|_| <$type>::from_f64(rng.normal() * 9.0)).collect::<Vec<_>>());
            let expected: Vec<$type> = a.iter().zip(&b).map(|(&a, &b)| (a * b + a) / b - <$type>::ONE).collect();
            for device in [cpus(), vec![Device::cpu().without_fusion()]].concat() {
                let (a, b) = (on(device, &vector(&a)), on(device, &vector(&b)));
                assert_eq!(((&a * &b + &a) / &b - <$type>::ONE).to_vec()?, expected, "on {device}");
                let exact = a.cast::<f64>().matmul(&b.cast());
                assert_eq!(a.matmul(&b).item()?, <$type>::from_f64(exact.item()?));
                assert_eq!(grad(&a, |a| (a * &b).sum_all()).to_vec()?, b.to_vec()?);
                assert!(long(device, &[f32::NAN]).cast::<$type>().is_nan().all_all().item()?);
            }
            Ok(())
        }
    )*};
}
half_tests!(f16_rounds_after_each_op: f16, bf16_rounds_after_each_op: bf16);

#[test]
fn booleans_have_logic_and_casts() -> Result<()> {
    for device in devices() {
        let (a, b) = (long(device, &[false, false, true, true]), long(device, &[false, true, false, true]));
        let results = [&a & &b, &a | &b, &a ^ &b, !&a, a.eq(&b), a.flip::<0>() & true];
        for (got, expected) in results.iter().zip([0b0001, 0b0111, 0b0110, 0b1100, 0b1001, 0b1100]) {
            assert_eq!(got.to_vec()?, [8, 4, 2, 1].map(|bit| expected & bit != 0).repeat(7));
        }
        assert_eq!(
            (a.any_all().item()?, a.all_all().item()?, a.cast::<u32>().sum_all().item()?),
            (true, false, 14)
        );
        assert_eq!(
            long(device, &[0., -0., 0.5, f32::NAN]).cast::<bool>().to_vec()?,
            [false, false, true, true].repeat(7)
        );
        let none = on(device, &vector::<bool>(&[]));
        assert_eq!((none.any_all().item()?, none.all_all().item()?), (false, true));
    }
    Ok(())
}

#[test]
fn sorting_is_stable_with_nan_last() {
    for device in devices() {
        let x = on(device, &Tensor::new([2., f32::NAN, 0., -3., 2., -0., f32::INFINITY]));
        assert_values(&x.sort::<0>().1, &[3., 2., 5., 0., 4., 6., 1.]);
        assert_values(&x.topk::<0, Const<4>>().1, &[1., 6., 0., 4.]);
    }
}

#[test]
fn constructors_fill_in_row_major_order() -> Result<()> {
    fn counts<T: Number>() {
        assert_values(&Tensor::<shape![2, 3], T>::arange().t(), &[0., 3., 1., 4., 2., 5.]);
        assert_values(&Tensor::<shape![2, 3], T>::eye(), &[1., 0., 0., 0., 1., 0.]);
        assert_values(
            &Tensor::<shape![2], T>::ones().cat::<0, _>(&Tensor::<shape![1], T>::zeros()),
            &[1., 1., 0.],
        );
    }
    [counts::<f32>, counts::<f64>, counts::<f16>, counts::<i64>, counts::<u8>]
        .iter()
        .for_each(|check| check());
    assert_eq!(Tensor::<shape![2], u64>::full(u64::MAX - 1).to_vec()?, [u64::MAX - 1; 2]);
    assert_eq!(Tensor::<shape![5]>::linspace(0.1, -0.7).to_vec()?, [0.1, -0.1, -0.3, -0.5, -0.7]);
    assert_eq!(Tensor::<shape![1]>::linspace(3., 9.).to_vec()?, [3.]);
    assert_values(&Tensor::new([2u8, 0]).one_hot::<Const<3>>(), &[0., 0., 1., 1., 0., 0.]);
    assert_values(&Tensor::<shape![40], u32>::arange().narrow::<0, Const<2>>(37).cast::<f32>(), &[37., 38.]);

    let (column, mut out): (Tensor<shape![2, 1], i32>, _) = (Tensor::new([[1], [2]]), [0; 4]);
    (&column * Tensor::new([10, 100])).copy_to_slice(&mut out)?;
    assert_eq!(out, [10, 100, 20, 200]);
    assert_eq!(
        error_message(column.copy_to_slice(&mut out)),
        "copy_to_slice: the shape [2, 1] has 2 elements, the slice 4"
    );
    Ok(())
}

#[test]
fn sizes_that_cannot_exist_are_errors() {
    let huge = |sizes: &[usize]| DynTensor::<f32>::arange_sized(Sizes::any(sizes));
    let overflow =
        "a tensor of shape [1099511627776, 1099511627776] is too large: its size in bytes overflows";
    assert_eq!(error_message(huge(&[1 << 40, 1 << 40]).exp().sum_all().item()), overflow);
    assert_eq!(error_message(DynTensor::<f32>::from_vec(vec![], [1 << 40, 1 << 40])), overflow);
    assert_eq!(
        error_message(huge(&[1 << 50]).eval()),
        "cannot allocate 4503599627370496 bytes; try a smaller batch or model"
    );
    for device in [Device::cpu(), Device::reference()] {
        let stretched = on(device, &vector(&[1f32])).expand_sized(Sizes::any([1 << 25, 1 << 25]));
        assert!(matches!(stretched.to_vec(), Err(Error::OutOfMemory { .. })));
        assert!(matches!(stretched.cumsum::<0>().sum_all().item(), Err(Error::OutOfMemory { .. })));
        assert!(matches!(stretched.matmul(&stretched).eval(), Err(Error::OutOfMemory { .. })));
    }
}

#[cfg(feature = "ndarray")]
#[test]
fn ndarray_arrays_convert_in_any_layout() -> Result<()> {
    let array = ndarray::arr2(&[[1f32, 2., 3.], [4., 5., 6.]]);
    let x = Tensor::<shape![3, Batch]>::from_ndarray(&array.t())?;
    assert_values(&x, &[1., 4., 2., 5., 3., 6.]);
    assert_eq!(x.t().to_ndarray::<ndarray::Ix2>()?, array);
    assert!(error_message(Tensor::<shape![3, Batch]>::from_ndarray(&array)).contains("axis 0 must be 3"));
    assert!(error_message(x.to_ndarray::<ndarray::Ix3>()).contains("does not have 3 axes"));
    Ok(())
}
