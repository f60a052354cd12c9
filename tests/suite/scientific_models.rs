//! A Fourier neural operator, a Gaussian process and a neural ODE, each on a problem whose answer is known.

use std::f32::consts::TAU;

use shapewise::prelude::*;

use crate::common::*;

dim!(Grid);

#[derive(Module)]
struct Fno {
    lift: Linear<1, 8>,
    spectral: ComplexParam<shape![8, 8, 4]>,
    skip: Linear<8, 8>,
    out: Linear<8, 1>,
}

impl Fno {
    fn forward(&self, u: &Tensor<shape![Batch, Grid]>) -> Tensor<shape![Batch, Grid]> {
        let x = self.lift.forward(&u.unsqueeze::<-1>());
        let modes = x.rfft::<1>().narrow::<1, Const<4>>(0);
        let mixed = modes.product(&self.spectral.tensor(), |x, w| einsum!("bmi,iom->bmo", x, w));
        let y = mixed.irfft_sized::<1, _>(x.size::<1>()) + self.skip.forward(&x);
        self.out.forward(&y.gelu()).squeeze::<-1>()
    }
}

#[test]
fn a_fourier_operator_learns_a_shift_on_one_grid_and_applies_it_on_another() -> Result<()> {
    let rng = &mut Rng::new(0);
    let mut waves = |points: usize| {
        let angle = Tensor::<_>::arange_sized(sizes![Grid::size(points)]) * (TAU / points as f32);
        let [a, b] = [(); 2].map(|()| Tensor::<_>::uniform_sized(sizes![Batch::size(32), 1], rng) * TAU);
        ((&angle + a).sin() + (angle * 3.0 + b).sin()) * 0.5
    };
    let (coarse, fine) = (waves(16), waves(80));
    let spectral = ComplexParam::new(Complex::new(Tensor::normal(rng) / 8.0, Tensor::normal(rng) / 8.0));
    let mut fno = Fno { lift: Linear::new(rng), spectral, skip: Linear::new(rng), out: Linear::new(rng) };
    let mut optimizer = Adam::new(1e-2);
    let mut step = TrainStep::new(&mut fno, &mut optimizer, |fno, u: &Tensor<shape![Batch, Grid]>| {
        mse_loss(&fno.forward(u), &u.roll::<1>(2))
    });
    for _ in 0..300 {
        step.call(&coarse)?;
    }
    // The waves' mean square is 0.25.
    let error = mse_loss(&step.model().forward(&fine), &fine.roll::<1>(10)).item()?;
    assert!(error < 0.0025, "{error}");
    Ok(())
}

#[cfg(feature = "linalg")]
#[test]
fn a_gaussian_process_finds_the_noise_and_the_input_that_does_not_matter() -> Result<()> {
    type Points = (Tensor<shape![100, 2], f64>, Tensor<shape![100], f64>);

    #[derive(Module)]
    struct Gp {
        log_length: Param<shape![2], f64>,
        log_noise: Param<shape![], f64>,
    }

    fn loss(gp: &Gp, (x, y): &Points) -> Tensor<shape![]> {
        let z = x / gp.log_length.tensor().exp();
        let distances = (z.unsqueeze::<1>() - z.unsqueeze::<0>()).square().sum::<-1>();
        let noise = Tensor::<shape![100, 100], f64>::eye() * (gp.log_noise.tensor() * 2.0).exp();
        let k = (distances * -0.5).exp() + noise;
        ((y.matmul(&k.solve(y)) + k.logdet()) * 0.5).cast()
    }

    let rng = &mut Rng::new(0);
    let x = Tensor::<shape![100, 2], f64>::normal(rng);
    let y = (x.at::<1>(0) * 2.0).sin() + Tensor::<shape![100], f64>::normal(rng) * 0.1;
    let points = (x, y);
    let mut gp = Gp { log_length: Param::from(Tensor::zeros()), log_noise: Param::from(Tensor::zeros()) };
    let mut optimizer = Adam::new(0.1);
    for _ in 0..100 {
        let (_, grads) = value_and_grad(&gp, |gp| loss(gp, &points));
        optimizer.step(&mut gp, grads)?;
    }
    // Three standard errors of a deviation that is estimated from 100 points.
    assert_near("noise", &values(&gp.log_noise.tensor().exp()), &[0.1], 0.022, 0.0);
    let lengths = values(&gp.log_length.tensor().exp());
    assert!(lengths[1] > 5.0 * lengths[0], "{lengths:?}");
    Ok(())
}

#[test]
fn a_neural_ode_learns_the_field_that_turns_the_plane() -> Result<()> {
    type Points = Tensor<shape![64, 2]>;

    fn odeint(field: &Linear<2, 2>, first: &Points, steps: usize) -> Points {
        let h = 1.0 / steps as f32;
        let rk4 = |z: &Points, _: &_| {
            let k1 = field.forward(z);
            let k2 = field.forward(&(z + &k1 * (h / 2.0)));
            let k3 = field.forward(&(z + &k2 * (h / 2.0)));
            let k4 = field.forward(&(z + &k3 * h));
            (z + (k1 + k2 * 2.0 + k3 * 2.0 + k4) * (h / 6.0), ())
        };
        scan(first, steps, rk4).0
    }

    let rng = &mut Rng::new(0);
    let (mut field, mut optimizer) = (Linear::new(rng), Adam::new(0.05));
    let (sin, cos) = 1f32.sin_cos();
    let turn = Tensor::new([[cos, sin], [-sin, cos]]);
    let mut step = TrainStep::new(&mut field, &mut optimizer, |field, z: &Points| {
        mse_loss(&odeint(field, z, 20), &z.matmul(&turn))
    });
    let points = Points::normal(rng);
    for _ in 0..300 {
        step.call(&points)?;
    }
    // A turn by one radian in unit time has the velocity (-y, x).
    let velocities = field.forward(&Tensor::new([[1f32, 0.0], [0.0, 1.0]]));
    assert_near("velocities", &values(&velocities), &[0.0, 1.0, -1.0, 0.0], 1e-3, 0.0);
    Ok(())
}
