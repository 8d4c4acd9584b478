//! Deficit round robin over lanes.

pub struct Router {
    /// With the rows that each gets in a turn.
    lanes: Vec<(usize, f64)>,
    deficits: Vec<f64>,
    turn: usize,
}

impl Router {
    /// From lanes and their weights. None without lanes.
    pub fn new(mut lanes: Vec<(usize, f64)>) -> Option<Self> {
        let heaviest = lanes.iter().map(|&(_, weight)| weight).reduce(f64::max)?;
        lanes.iter_mut().for_each(|(_, weight)| *weight /= heaviest);
        Some(Self { deficits: vec![0.0; lanes.len()], lanes, turn: 0 })
    }

    pub fn next(&mut self, rows: u32) -> usize {
        if let [(only, _)] = self.lanes[..] {
            return only;
        }
        while self.deficits[self.turn] < 1.0 {
            self.turn = (self.turn + 1) % self.lanes.len();
            self.deficits[self.turn] += self.lanes[self.turn].1;
        }
        self.deficits[self.turn] -= f64::from(rows);
        self.lanes[self.turn].0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_are_dealt_out_evenly_by_weight() {
        let mut router = Router::new(vec![(7, 100.0), (9, 50.0)]).unwrap();
        assert_eq!([1; 6].map(|rows| router.next(rows)), [7, 9, 7, 7, 9, 7]);
        assert_eq!([4, 1, 1].map(|rows| router.next(rows)), [7, 9, 9]);
    }
}
