//! The removal of stored data that is no longer needed.

use std::time::Duration;

use super::harness::for_each_seed;
use crate::simulator::database::TableId::{Child, Keyless, Parent};
use crate::simulator::database::{Database, OnDelete};
use crate::simulator::routes::RouteKind;
use crate::storage::Keyspace;

#[test]
fn the_state_of_a_removed_route_is_collected_after_thirty_days() {
    for_each_seed(&[RouteKind::Join, RouteKind::SharedKey, RouteKind::Keyless], |simulation| {
        simulation.insert(Parent, [1, 0, 1]);
        simulation.insert(Keyless, [1, 0, 1]);
        simulation.start_and_assert_converges();
        for id in 0..10 {
            simulation.insert(Child, [id, 1, 0]);
        }
        simulation.assert_converges();
        simulation.routes.clear();
        simulation.reload().unwrap();
        simulation.assert_converges();
        assert!(simulation.count_keys(Keyspace::Outputs) > 10);

        simulation.now = simulation.now + Duration::from_secs(31 * 24 * 3600);
        simulation.assert_converges();
        for keyspace in [
            Keyspace::Outputs,
            Keyspace::Producers,
            Keyspace::LastWriters,
            Keyspace::RowCounts,
            Keyspace::LookupRows,
            Keyspace::DependentRows,
        ] {
            assert_eq!(simulation.count_keys(keyspace), 0, "{keyspace:?}");
        }
    });
}

#[test]
fn retracted_addresses_leave_nothing_in_the_state() {
    for_each_seed(&[RouteKind::SharedKey, RouteKind::JoinedKey], |simulation| {
        simulation.start_and_assert_converges();
        for id in 0..10 {
            simulation.insert(Child, [id, id / 2, 0]);
        }
        simulation.assert_converges();
        for id in 0..10 {
            simulation.delete(Child, id);
        }
        simulation.assert_converges();
        for keyspace in [
            Keyspace::Outputs,
            Keyspace::Producers,
            Keyspace::LastWriters,
            Keyspace::LastWriteSequences,
            Keyspace::DependentRows,
        ] {
            assert_eq!(simulation.count_keys(keyspace), 0, "{keyspace:?}");
        }
    });
}

#[test]
fn a_truncate_empties_the_foreign_key_index() {
    for_each_seed(&[RouteKind::Filter], |simulation| {
        simulation.database = Database::new(OnDelete::Cascade);
        simulation.insert(Parent, [1, 0, 0]);
        (0..5).for_each(|id| simulation.insert(Child, [id, 1, 0]));
        simulation.start_and_assert_converges();
        assert_eq!(simulation.count_keys(Keyspace::Outputs), 10);
        simulation.database.truncate(Child);
        simulation.assert_converges();
        assert_eq!(simulation.count_keys(Keyspace::Outputs), 0);
    });
}
