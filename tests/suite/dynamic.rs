//! Mistakes that show only in run-time sizes.

use shapewise::prelude::*;

use crate::common::*;

fn zeros(sizes: &[usize]) -> DynTensor {
    Tensor::zeros_sized(Sizes::any(sizes))
}

#[test]
fn dyn_tensors_follow_numpy() {
    assert_eq!(*(zeros(&[4, 1, 3]) + zeros(&[5, 1])).sizes(), [4, 5, 3]);
    assert_eq!(*(Tensor::<shape![2, 3]>::zeros() + zeros(&[7, 1, 1])).sizes(), [7, 2, 3]);
    assert_eq!(*zeros(&[4, 1, 2, 3]).matmul(&zeros(&[5, 3, 6])).sizes(), [4, 5, 2, 6]);
    let broadcast = einsum("i...j, j -> ...i", &[&(zeros(&[2, 5, 3]) + 1.), &vector(&[2.])]).unwrap();
    assert_eq!((&*broadcast.sizes(), values(&broadcast)), (&[5, 2][..], vec![6.; 10]));
}

#[test]
fn a_shape_error_panics_with_the_op_and_both_shapes() {
    let batch = |size| Tensor::<shape![Batch, 3]>::zeros_sized(sizes![Batch::size(size), 3]);
    let (x, ids) = (zeros(&[2, 3]), vector(&[0u32]));
    let cases: [(&dyn Fn(), &str); 17] = [
        (
            &|| drop(batch(4) + batch(1)),
            "add: the shapes [Batch=4, 3] and [Batch=1, 3] do not fit: Batch is 4 in one and 1 in the other",
        ),
        (
            &|| drop(batch(4).t().matmul(&batch(5))),
            "matmul: the shapes [3, Batch=4] and [Batch=5, 3] do not fit: Batch is 4 in one and 5 in the other",
        ),
        (
            &|| drop(batch(1) * &x),
            "mul: the shapes [Batch=1, 3] and [2, 3] do not fit: an axis of 1 does not broadcast with one of 2",
        ),
        (
            &|| drop(&x - zeros(&[2])),
            "sub: the shapes [2, 3] and [2] do not fit: an axis of 3 does not broadcast with one of 2",
        ),
        (
            &|| drop(x.matmul(&x)),
            "matmul: the shapes [2, 3] and [2, 3] do not fit: the left has 3 columns, the right has 2 rows",
        ),
        (&|| drop(x.sum::<-3>()), "sum: axis -3 is out of range for the shape [2, 3]"),
        (&|| drop(x.sum_over_keep::<axes![1, -1]>()), "sum: [1, -1] lists an axis of the shape [2, 3] twice"),
        (
            &|| drop(x.reshape_sized(Sizes::any([4]))),
            "reshape: cannot reshape [2, 3] into [4]: 6 elements are not 4",
        ),
        (
            &|| drop(batch(5).reshape::<shape![Seq, 2]>()),
            "reshape: cannot reshape [Batch=5, 3], of 15 elements, into [Seq, 2]",
        ),
        (&|| drop(batch(5).fit::<shape![4, 3]>()), "fit: axis 0 must be 4 in [4, 3], but is 5 in [5, 3]"),
        (
            &|| drop(batch(5).narrow::<0, Const<2>>(4)),
            "narrow: the slice 4..6 reaches past an axis of 5; the shape is [Batch=5, 3]",
        ),
        (
            &|| drop(x.cat::<0, _>(&x.t())),
            "cat: the shapes [2, 3] and [3, 2] do not fit: they may differ only on axis 0",
        ),
        (&|| drop(x.squeeze::<0>()), "squeeze: the axis has size 2, not 1; the shape is [2, 3]"),
        (
            &|| drop(x.split_heads::<Const<2>>()),
            "split_heads: a width of 3 does not split into 2 heads; the shape is [2, 3]",
        ),
        (
            &|| drop(x.max_pool1d::<4, 1, 0>()),
            "max_pool1d: a kernel of 4 does not fit an axis of 3 (padding 0, dilation 1); the shape is [2, 3]",
        ),
        (
            &|| drop(cross_entropy(&x, &ids)),
            "cross_entropy: the shapes [2, 3] and [1] do not fit: there must be one label for each row of logits",
        ),
        (
            &|| drop(einsum!("bi,bi->b", &batch(2), &batch(1))),
            "einsum: `b` is 2 in operand 1, but 1 in operand 2",
        ),
    ];
    cases.iter().for_each(|(mistake, message)| assert_eq!(panic_message(mistake), *message));
}

#[test]
fn a_reshape_cannot_move_a_named_dim_past_a_new_one() {
    dim!(Heads);
    let x = Tensor::<shape![Batch, Seq, 8]>::zeros_sized(sizes![Batch::size(2), Seq::size(3), 8]);
    assert_eq!(*x.reshape::<shape![Batch, Seq, Heads, 4]>().sizes(), [2, 3, 2, 4]);
    let message = panic_message(|| x.reshape::<shape![Batch, Heads, Seq, 4]>());
    assert!(
        message.contains("into [Batch, Heads, Seq, 4]: a reshape never reorders axes, use `transpose`"),
        "{message}"
    );
}

#[test]
fn rearrange_takes_dyn_tensors() {
    let moved: DynTensor = rearrange!("out (in k) -> k in out", &zeros(&[2, 12]), k = 3);
    assert_eq!(*moved.sizes(), [3, 4, 2]);
    assert_eq!(
        panic_message(|| rearrange!("a b -> b a", &moved)),
        "rearrange: the pattern names 2 axes, but the shape is [3, 4, 2]"
    );
}

#[test]
fn conversions_name_the_axis_and_both_sizes() {
    let x = zeros(&[2, 3]);
    assert_eq!(x.typed::<shape![Batch, 3]>().unwrap().size::<0>().get(), 2);
    assert_eq!(
        error_message(x.typed::<shape![Batch, 4]>()),
        "typed: axis 1 must be 4 in [Batch, 4], but is 3 in [2, 3]"
    );
    assert_eq!(
        error_message(x.typed::<shape![Seq, Seq]>()),
        "typed: axis 0 must be Seq = 3 in [Seq, Seq], but is 2 in [2, 3]"
    );
    assert_eq!(error_message(x.typed::<shape![6]>()), "typed: [6] has 1 axes, but [2, 3] has 2");
    assert_eq!(error_message(x.item()), "item: needs one element, but the shape is [2, 3]");
    let short = Tensor::<shape![Batch, 3]>::from_vec(vec![0.; 5], [2, 3]);
    assert_eq!(error_message(short), "from_vec: the shape [2, 3] takes 6 values, but there are 5");
    assert_eq!(
        error_message(Sizes::<shape![Batch, 3]>::new([2, 4])),
        "sizes: axis 1 must be 3 in [Batch, 3], but is 4 in [2, 4]"
    );
}

#[test]
fn run_time_einsum_explains_a_bad_pattern() {
    let x = zeros(&[2, 3]);
    for (pattern, message) in [
        ("ij->i", "`ij->i` has 1 operands, but 2 are given"),
        ("ij,jk->ik", "`j` is 3 in operand 1, but 2 in operand 2"),
        ("ijk,ij", "`ijk` names 3 axes, but operand 1 has the shape [2, 3]"),
        ("i2,ij", "`2` in `i2` is not a letter"),
        ("ij,ij->z", "`z` must appear once in the result of `ij,ij->z`, and in some operand"),
        ("ij,ij->ii", "`i` must appear once in the result of `ij,ij->ii`, and in some operand"),
    ] {
        assert_eq!(error_message(einsum(pattern, &[&x, &x])), format!("einsum: {message}"));
    }
}
