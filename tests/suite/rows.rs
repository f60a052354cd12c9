//! Whole rows by index.

use shapewise::prelude::*;

use crate::common::*;
use crate::plans::kernels;

#[test]
fn rows_are_gathered_and_scattered_as_by_plain_loops() {
    let rng = &mut Rng::new(0);
    for [size, count, width] in [[5, 12, 3], [7, 30, 1], [3, 0, 4], [40, 1200, 50]] {
        let index: Vec<i64> = (0..count).map(|_| rng.below(size) as i64).collect();
        // Whole numbers, whose sums are exact. The table is stored by columns.
        let table = (normal(&[width, size], rng) * 4.0).round().t();
        let rows = (normal(&[count, width], rng) * 4.0).round();
        let [old, new] = [&table, &rows].map(values);
        let [mut replaced, mut added] = [old.clone(), old.clone()];
        let mut gathered = Vec::new();
        for at in 0..count * width {
            let place = index[at / width] as usize * width + at % width;
            gathered.push(old[place]);
            replaced[place] = new[at];
            added[place] += new[at];
        }
        for device in devices() {
            let [table, rows] = [&table, &rows].map(|tensor| on(device, tensor));
            let index = on(device, &vector(&index));
            assert_eq!(values(&table.gather_rows(&index)), gathered, "{device}");
            assert_eq!(values(&table.scatter_rows(&index, &rows)), replaced, "{device}");
            assert_eq!(values(&table.scatter_add_rows(&index, &rows)), added, "{device}");
            let gradient = grad(&table, |table| (table.gather_rows(&index) * &rows).sum_all());
            assert_eq!(values(&(gradient + table)), added, "{device}");
        }
    }
}

#[test]
fn a_row_scatter_has_gradients_with_repeated_indices() -> Result<()> {
    let rng = &mut Rng::new(1);
    let index = tensor(&[2u32, 0, 2, 3], &[2, 2]);
    let inputs = [&[4, 3, 2][..], &[2, 2, 1, 2]].map(|sizes| normal(sizes, rng).cast::<f64>());
    gradcheck(&inputs, |[table, rows]| table.scatter_rows(&index, rows).sin())?;
    gradcheck(&inputs, |[table, rows]| table.scatter_add_rows(&index, rows).sin())
}

#[test]
fn a_row_outside_the_table_is_an_error_that_names_the_line() {
    for device in devices() {
        let table = on(device, &Tensor::<shape![3, 2]>::ones());
        let (line, scattered) = (line!(), table.scatter_rows(&on(device, &Tensor::new([1i32, -1, 3])), 0.0));
        assert_contains(
            &error_message(scattered.eval()),
            &["is out of range for an axis of size 3", &format!("rows.rs:{line}")],
        );
    }
}

#[test]
fn an_embedding_and_its_gradient_take_one_kernel_each() {
    let rng = &mut Rng::new(2);
    let [table, dy] = [[50, 8], [6, 8]].map(|sizes| normal(&sizes, rng));
    let index = vector(&[4u32, 1, 4, 9, 0, 49]);
    assert_eq!(kernels(|| table.gather_rows(&index).eval()), ["gather_rows 6x8"]);
    assert_eq!(kernels(|| table.scatter_add_rows(&index, &dy).eval()), ["scatter_rows 50x8"]);
}
