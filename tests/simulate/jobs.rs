//! Made-up programs, written as traces.

use std::collections::HashMap;
use std::fmt::Write;

use ulms_core::trace::{HEADER, Record};

pub const MIB: u64 = 1 << 20;
const LAYERS: usize = 24;
const WEIGHT: u64 = 32 * MIB;

/// A trace in the making, with a caching allocator that reuses blocks in a random order.
pub struct Job {
    pub text: String,
    /// The most bytes in tensors at once.
    pub peak: u64,
    pub random: fastrand::Rng,
    live: u64,
    next_address: u64,
    /// Each tensor's size and that of its allocation.
    tensors: HashMap<u64, (u64, u64)>,
    cached: Vec<(u64, u64)>,
}

impl Job {
    pub fn new() -> Self {
        Self {
            text: format!("{HEADER}\n"),
            peak: 0,
            random: fastrand::Rng::with_seed(1),
            live: 0,
            next_address: 1 << 46,
            tensors: HashMap::new(),
            cached: Vec::new(),
        }
    }

    pub fn write(&mut self, record: Record<'_>) {
        writeln!(self.text, "{record}").unwrap();
    }

    pub fn step(&mut self) {
        self.write(Record::Sync { stream: 0 });
        self.write(Record::Step);
    }

    pub fn alloc(&mut self, bytes: u64) -> u64 {
        let address = self.next_address;
        self.next_address += bytes.next_multiple_of(2 * MIB);
        self.write(Record::Alloc { address, bytes });
        address
    }

    fn tensor(&mut self, bytes: u64) -> u64 {
        self.random.shuffle(&mut self.cached);
        let fitting = (0..self.cached.len())
            .filter(|&index| (bytes..2 * bytes).contains(&self.cached[index].1));
        let (address, room) = match fitting.min_by_key(|&index| self.cached[index].1) {
            Some(index) => self.cached.swap_remove(index),
            None => (self.alloc(bytes), bytes),
        };
        self.tensors.insert(address, (bytes, room));
        self.live += bytes;
        self.peak = self.peak.max(self.live);
        self.write(Record::Tensor { address, bytes });
        address
    }

    fn drop(&mut self, address: u64) {
        let (bytes, room) = self.tensors.remove(&address).unwrap();
        self.live -= bytes;
        self.cached.push((address, room));
        self.write(Record::Drop { address });
    }

    pub fn launch(&mut self, id: u64, micros: u64, addresses: &[u64]) {
        self.write(Record::Launch {
            id,
            stream: 0,
            nanos: micros * 1000,
            addresses,
        });
    }

    /// Launches a kernel that fills a new tensor.
    fn compute(&mut self, id: u64, micros: u64, inputs: &[u64], bytes: u64) -> u64 {
        let output = self.tensor(bytes);
        self.launch(id, micros, &[inputs, &[output]].concat());
        output
    }
}

/// A stack of equal layers, trained with two moments a weight.
pub struct Model {
    pub job: Job,
    /// Choose kernels by the batch's size, add a memset to some, and leave stale pointers about.
    pub noisy: bool,
    weights: Vec<[u64; 3]>,
    gradients: Vec<Option<u64>>,
}

impl Model {
    pub fn new() -> Self {
        let mut job = Job::new();
        let weights = (0..LAYERS)
            .map(|_| [0; 3].map(|id| job.compute(id, 20, &[], WEIGHT)))
            .collect();
        job.step();
        Self {
            job,
            noisy: false,
            weights,
            gradients: vec![None; LAYERS],
        }
    }

    fn matmul(&mut self, id: u64, inputs: &[u64], bytes: u64, batch: u64) -> u64 {
        let (mut id, mut inputs) = (id, inputs.to_vec());
        if self.noisy {
            id += 100 * (batch / MIB % 5);
            if (batch / MIB).is_multiple_of(3) {
                let workspace = self.job.compute(9, 5, &[], 4096);
                inputs.insert(0, workspace);
                self.job.drop(workspace);
            }
            if self.job.random.u8(..20) == 0 {
                inputs.push(
                    self.job
                        .random
                        .choice(&self.job.cached)
                        .map_or(0, |block| block.0),
                );
            }
        }
        self.job.compute(id, 20 * batch / MIB, &inputs, bytes)
    }

    /// Returns the output, and each layer's input and product if they are to be saved.
    fn forward(&mut self, batch: u64, save: bool) -> (u64, Vec<[u64; 2]>) {
        let mut saved = Vec::new();
        let mut input = self.job.compute(1, 20, &[], batch);
        for layer in 0..LAYERS {
            let product = self.matmul(2, &[input, self.weights[layer][0]], batch, batch);
            let scaled = self.job.compute(3, batch / MIB, &[product], batch);
            let output = self.job.compute(4, batch / MIB, &[scaled, input], batch);
            self.job.drop(scaled);
            if save {
                saved.push([input, product]);
            } else {
                self.job.drop(input);
                self.job.drop(product);
            }
            input = output;
        }
        (input, saved)
    }

    pub fn evaluate(&mut self, batch: u64) {
        let (output, _) = self.forward(batch, false);
        self.job.drop(output);
    }

    /// A forward and a backward pass, with activations of `batch` bytes each.
    pub fn accumulate(&mut self, batch: u64) {
        let (mut flow, saved) = self.forward(batch, true);
        for (layer, [input, product]) in saved.into_iter().enumerate().rev() {
            let inner = self.job.compute(5, batch / MIB, &[flow, product], batch);
            self.job.drop(flow);
            self.job.drop(product);
            let gradient = self.matmul(6, &[inner, input], WEIGHT, batch);
            flow = self.matmul(7, &[inner, self.weights[layer][0]], batch, batch);
            self.job.drop(inner);
            self.job.drop(input);
            if let Some(sum) = self.gradients[layer] {
                self.job.launch(4, 40, &[sum, gradient]);
                self.job.drop(gradient);
            } else {
                self.gradients[layer] = Some(gradient);
            }
        }
        self.job.drop(flow);
    }

    /// Updates the weights and ends the step.
    pub fn update(&mut self) {
        let gradients: Vec<_> = self.gradients.iter_mut().filter_map(Option::take).collect();
        for (state, gradient) in self.weights.iter().zip(&gradients) {
            self.job
                .launch(8, 100, &[&state[..], &[*gradient]].concat());
        }
        gradients
            .into_iter()
            .for_each(|gradient| self.job.drop(gradient));
        self.job.step();
    }
}

/// A step for each of these sizes of activation, in MiB.
pub fn training(batches: &[u64], noisy: bool) -> Job {
    let mut model = Model {
        noisy,
        ..Model::new()
    };
    for batch in batches {
        model.accumulate(batch * MIB);
        model.update();
    }
    model.job
}

/// Eight steps of four batches each.
pub fn accumulation(noisy: bool) -> Job {
    let mut model = Model {
        noisy,
        ..Model::new()
    };
    for _ in 0..8 {
        for _ in 0..4 {
            let batch = if noisy {
                model.job.random.u64(48..=64)
            } else {
                64
            };
            model.accumulate(batch * MIB);
        }
        model.update();
    }
    model.job
}

/// Twelve steps; the fourth and the eighth begin with three batches of evaluation.
pub fn evaluation() -> Job {
    let mut model = Model::new();
    for step in 1..=12 {
        if step == 4 || step == 8 {
            (0..3).for_each(|_| model.evaluate(64 * MIB));
        }
        model.accumulate(64 * MIB);
        model.update();
    }
    model.job
}

/// One kernel of a millisecond over each of 64 arrays of 64 MiB, with no tensor reports.
pub fn sweeps(steps: usize, shuffled: bool) -> Job {
    let mut job = Job::new();
    let mut arrays: Vec<_> = (0..64).map(|_| job.alloc(64 * MIB)).collect();
    job.peak = 64 * 64 * MIB;
    job.step();
    for _ in 0..steps {
        if shuffled {
            job.random.shuffle(&mut arrays);
        }
        arrays
            .iter()
            .for_each(|&array| job.launch(0, 1000, &[array]));
        job.step();
    }
    job
}

/// Goes round 40 arrays, and takes 120 turns on each.
pub fn inner_loops(take_turn: impl Fn(&mut Job, u64, u64)) -> Job {
    let mut job = Job::new();
    let arrays = Vec::from_iter((0..40).map(|_| job.tensor(128 * MIB)));
    for _ in 0..8 {
        job.step();
        for &array in &arrays {
            (0..120).for_each(|turn| take_turn(&mut job, array, turn));
        }
    }
    job.step();
    job
}
