//! Prints the figures as a Markdown table.

/// One run's figures, in the order of the table's columns.
pub type Figures = [f64; COLUMNS];

const COLUMNS: usize = 6;
/// This many standard errors to each side make an interval of 95%.
const STANDARD_ERRORS: f64 = 2.0;

pub fn print_head() {
    println!(
        "| Load | Gateway | Events/s | Median ms | p99 ms | Gateway µs/event | Brokers µs/event | Peak MiB |"
    );
    println!("|---|---|---|---|---|---|---|---|");
}

pub fn print_runs(load: &str, contestant: &str, runs: &[Figures]) {
    print_row(load, contestant, |column| {
        median_and_range(runs.iter().map(|figures| figures[column]).collect())
    });
}

/// Compares within each round, since only there have the contestants met the same machine.
pub fn print_ratios(load: &str, other: &str, own_runs: &[Figures], other_runs: &[Figures]) {
    print_row(load, &format!("Keyway / {other}"), |column| {
        let rounds = own_runs.iter().zip(other_runs);
        mean_and_interval(rounds.map(|(own, other)| own[column] / other[column]))
    });
}

fn print_row(load: &str, name: &str, cell: impl Fn(usize) -> String) {
    let cells: Vec<_> = (0..COLUMNS).map(cell).collect();
    println!("| {load} | {name} | {} |", cells.join(" | "));
}

/// The median, and half the range as a share of it.
fn median_and_range(mut values: Vec<f64>) -> String {
    values.sort_by(f64::total_cmp);
    let median = values[values.len() / 2];
    let decimals = if median < 10.0 {
        2
    } else {
        usize::from(median < 100.0)
    };
    let percent = 50.0 * (values[values.len() - 1] - values[0]) / median;
    format!("{median:.decimals$} ±{percent:.0}%")
}

/// The geometric mean, in which twice as fast and half as fast cancel out, and how far it may be off.
fn mean_and_interval(ratios: impl Iterator<Item = f64>) -> String {
    let logarithms: Vec<_> = ratios.map(f64::ln).collect();
    let count = logarithms.len() as f64;
    let mean = logarithms.iter().sum::<f64>() / count;
    if logarithms.len() < 2 {
        return format!("{:.3}", mean.exp());
    }
    let squares: f64 = logarithms.iter().map(|value| (value - mean).powi(2)).sum();
    let standard_error = (squares / (count - 1.0) / count).sqrt();
    let percent = 100.0 * (STANDARD_ERRORS * standard_error).exp_m1();
    format!("{:.3} ±{percent:.1}%", mean.exp())
}
