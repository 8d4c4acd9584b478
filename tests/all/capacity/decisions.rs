//! What each policy decides in one small scene, as a snapshot.

use hotberth::model::Span;
use hotberth::serving::{Group, GroupId, Latencies, ModelId, Stream, StreamId, Submission};

use super::rig::{Rig, describe, ms, profiles, stream};

const SCENE: &str = "\
s0 is busy, s1 and s2 are variants that share the layers m9, and s3 feeds s4 in a query.
Requests come in bursts at 0, 4 and 8 ms. At 12 ms comes one with only 22 ms to spare, and then nothing.";

fn play(words: &str) -> String {
    let mut rig = Rig::new(5, 0);
    let expecting = |id, rate| Stream { expected_rate: Some(rate), ..stream(id) };
    rig.add(expecting(0, 400.0), 300);
    rig.add_model(ModelId(9), 200);
    let (group, model) = (GroupId(0), ModelId(9));
    rig.core.set_group(Group { id: group, model, profiles: profiles("gpu") }).unwrap();
    for id in [1, 2] {
        let profiles = [("gpu".into(), Latencies::new([(8, ms(1))]).unwrap())].into();
        rig.add(Stream { group: Some(group), profiles, ..expecting(id, 40.0) }, 50);
    }
    rig.add(Stream { target: ms(80), ..expecting(3, 20.0) }, 300);
    rig.add(Stream { target: ms(80), parent: Some(StreamId(3)), ..expecting(4, 120.0) }, 300);

    let mut rig = rig.under(words);
    for burst in [&[0, 0, 0, 1, 2, 3][..], &[0; 20], &[1, 2, 1, 4, 4, 4]] {
        burst.iter().for_each(|&stream| _ = rig.submit(stream));
        rig.pass(ms(4));
    }
    let deadline = Some(rig.core.now() + ms(22));
    rig.core.submit(Submission { deadline, ..Submission::single(StreamId(0)) }).unwrap();
    rig.pass(Span::from_secs(31));

    let lines = rig.effects.iter();
    let lines = lines
        .map(|(time, effect)| format!("\n{:>7.1} ms  {}", time.0 as f64 / 1e3, describe(effect)));
    format!("{words}\n{SCENE}\n{}", lines.collect::<String>())
}

#[test]
fn decisions_match_their_snapshots() {
    for (name, words) in [
        ("nexus", "nexus"),
        ("nexus-deferred", "nexus dispatcher=deferred"),
        ("nexus-as-published", "nexus routing=fixed"),
        ("timeout-batch", "timeout-batch"),
    ] {
        insta::with_settings!({ prepend_module_to_snapshot => false, omit_expression => true }, {
            insta::assert_snapshot!(name, play(words));
        });
    }
}
