//! Linear least squares with a normal prior on each unknown, for all the metrics at once.
//!
//! The prior keeps an unknown that the samples do not determine from taking a wild value, and gives
//! it a large error instead.

use super::{METRICS, Percentages};

/// The samples are expected to miss the model by this many points. Real ones miss it by 1 to 5.
pub const EXPECTED_RESIDUAL: f64 = 2.0;

/// The unknowns that take part in something, by their indexes, each with its weight.
pub type Combination = [(usize, f64)];

/// What is believed about an unknown before any sample is seen.
#[derive(Clone, Copy)]
pub struct Prior {
    pub mean: f64,
    pub deviation: f64,
}

/// The normal equations, to which samples are added one by one.
pub struct Equations {
    /// This is the lower triangle of the matrix, by rows.
    matrix: Vec<Vec<f64>>,
    right_sides: Vec<Percentages>,
}

/// The values that explain the samples best.
pub struct Solution {
    /// This is the Cholesky factor of the equations' matrix, by rows.
    factor: Vec<Vec<f64>>,
    values: Vec<Percentages>,
}

impl Equations {
    pub fn new(priors: &[Prior]) -> Self {
        let mut equations = Self {
            matrix: (1..=priors.len()).map(|len| vec![0.0; len]).collect(),
            right_sides: vec![[0.0; METRICS]; priors.len()],
        };
        for (index, prior) in priors.iter().enumerate() {
            let weight = EXPECTED_RESIDUAL / prior.deviation;
            equations.add(&[(index, weight)], [weight * prior.mean; METRICS]);
        }
        equations
    }

    /// Adds a sample, which says that `combination` has these values. Its indexes must ascend.
    pub fn add(&mut self, combination: &Combination, values: Percentages) {
        for (position, &(row, weight)) in combination.iter().enumerate() {
            for &(column, other_weight) in &combination[..=position] {
                self.matrix[row][column] += weight * other_weight;
            }
            for (sum, value) in self.right_sides[row].iter_mut().zip(values) {
                *sum += weight * value;
            }
        }
    }

    pub fn solve(self) -> Solution {
        let Self { matrix: mut factor, right_sides } = self;
        for index in 0..factor.len() {
            let (done, [row, ..]) = factor.split_at_mut(index) else { break };
            substitute_forward(done, row);
            row[index] = (row[index] - dot(&row[..index], &row[..index])).sqrt();
        }
        let mut values = right_sides;
        for metric in 0..METRICS {
            let mut column = Vec::from_iter(values.iter().map(|value| value[metric]));
            substitute_forward(&factor, &mut column);
            for (index, row) in factor.iter().enumerate().rev() {
                let value = column[index] / row[index];
                column.iter_mut().zip(row).for_each(|(rest, weight)| *rest -= weight * value);
                values[index][metric] = value;
            }
        }
        Solution { factor, values }
    }
}

impl Solution {
    pub fn value_of(&self, combination: &Combination) -> Percentages {
        std::array::from_fn(|metric| {
            combination.iter().map(|&(index, weight)| weight * self.values[index][metric]).sum()
        })
    }

    /// Returns the standard error of `combination`, if the samples have independent errors of 1.
    pub fn spread_of(&self, combination: &Combination) -> f64 {
        let mut weights = vec![0.0; self.factor.len()];
        combination.iter().for_each(|&(index, weight)| weights[index] += weight);
        substitute_forward(&self.factor, &mut weights);
        dot(&weights, &weights).sqrt()
    }
}

/// Replaces the start of `vector` with the `x` for which `triangle × x` is that start.
fn substitute_forward(triangle: &[Vec<f64>], vector: &mut [f64]) {
    for (index, row) in triangle.iter().enumerate() {
        vector[index] = (vector[index] - dot(&row[..index], &vector[..index])) / row[index];
    }
}

/// Separate sums let the compiler use vector instructions, which makes this four times as fast.
fn dot(one: &[f64], other: &[f64]) -> f64 {
    let ((ones, one_rest), (others, other_rest)) = (one.as_chunks::<8>(), other.as_chunks::<8>());
    let mut sums = [0.0; 8];
    for (one, other) in ones.iter().zip(others) {
        sums = std::array::from_fn(|lane| sums[lane] + one[lane] * other[lane]);
    }
    sums.into_iter().chain(one_rest.iter().zip(other_rest).map(|(one, other)| one * other)).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    const PRIOR: Prior = Prior { mean: 30.0, deviation: 35.0 };

    #[test]
    fn mixtures_in_different_proportions_give_each_part() {
        let mut equations = Equations::new(&[PRIOR; 20]);
        for sample in 0..2000 {
            let (first, share) = (sample % 19, f64::from(sample as u32 % 11) / 10.0);
            let value = share * first as f64 + (1.0 - share) * (first + 1) as f64;
            equations.add(&[(first, share), (first + 1, 1.0 - share)], [value; METRICS]);
        }
        let solution = equations.solve();
        for index in 0..20 {
            assert!((solution.value_of(&[(index, 1.0)])[0] - index as f64).abs() < 0.01);
        }
    }

    #[test]
    fn parts_that_are_always_mixed_alike_are_unsure_and_their_mean_is_not() {
        let (mut equations, halves) = (Equations::new(&[PRIOR; 2]), [(0, 0.5), (1, 0.5)]);
        (0..100).for_each(|_| equations.add(&halves, [80.0; METRICS]));
        let solution = equations.solve();
        assert!(EXPECTED_RESIDUAL * solution.spread_of(&[(0, 1.0)]) > 20.0);
        assert!(EXPECTED_RESIDUAL * solution.spread_of(&halves) < 1.0);
    }
}
