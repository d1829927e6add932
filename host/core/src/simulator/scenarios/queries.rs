//! Scenarios of routes with derived tables.

use super::harness::for_each_seed;
use crate::simulator::database::TableId::{Child, Keyless, Parent};
use crate::simulator::queries::QueryKind;
use crate::simulator::routes::{Defect, RouteKind};
use crate::simulator::simulation::Simulation;
use crate::simulator::source::SourceKind;
use crate::simulator::transform::POISON_VALUE;
use crate::status::{RefreshStep, RouteState};
use crate::storage::Keyspace;

const TOTALS: RouteKind = RouteKind::Query(QueryKind::Totals);
const JOINED_TOTALS: RouteKind = RouteKind::Query(QueryKind::JoinedTotals);
const GRAND_TOTAL: RouteKind = RouteKind::Query(QueryKind::GrandTotal);

impl Simulation {
    /// Inserts 3 parents, and `child_count` children that are distributed over them, with the values 1 to 3.
    fn insert_groups(&mut self, child_count: i64) {
        for id in 0..3 {
            self.insert(Parent, [id, 0, id]);
        }
        for id in 0..child_count {
            self.insert(Child, [id, id % 3, id % 3 + 1]);
        }
    }

    fn count_documents(&self) -> u64 {
        self.server.targets.values().map(|target| target.documents.len() as u64).sum()
    }

    fn reload_version(&mut self, version: i64) {
        self.routes[0].version = version;
        self.reload().unwrap();
    }
}

#[test]
fn a_first_load_writes_no_partial_aggregate() {
    for route in RouteKind::RANDOMIZED.into_iter().filter(|route| matches!(route, RouteKind::Query(_))) {
        for_each_seed(&[route], |simulation| {
            simulation.insert_groups(30);
            simulation.insert(Keyless, [1, 0, 1]);
            simulation.start_and_assert_converges();
            assert_eq!(simulation.server.write_count, simulation.count_documents(), "{route:?}");
        });
    }
}

#[test]
fn a_backlog_of_messages_writes_no_partial_aggregate() {
    for_each_seed(&[TOTALS], |simulation| {
        simulation.source_kind = SourceKind::Messages;
        simulation.insert_groups(30);
        simulation.start_and_assert_converges();
        assert_eq!(simulation.server.write_count, 3);
    });
}

#[test]
fn a_refresh_of_unchanged_rows_writes_nothing() {
    for_each_seed(&[JOINED_TOTALS, RouteKind::Query(QueryKind::Union)], |simulation| {
        simulation.insert_groups(30);
        simulation.insert(Keyless, [1, 0, 1]);
        simulation.start_and_assert_converges();
        let write_count = simulation.server.write_count;
        simulation.resync(false);
        simulation.assert_converges();
        // The new column gives each keyless row another id.
        simulation.database.add_column(Keyless, 1);
        simulation.assert_converges();
        assert_eq!(simulation.server.write_count, write_count);
    });
}

#[test]
fn a_changelog_gets_no_event_for_a_change_that_leaves_its_group_unchanged() {
    for_each_seed(&[RouteKind::Query(QueryKind::TotalsChangelog)], |simulation| {
        simulation.insert_groups(9);
        simulation.start_and_assert_converges();
        simulation.database.write_row(Child, Some(0), Some([100, 0, 1]));
        simulation.assert_converges();
        assert_eq!(simulation.server.write_count, 3);
    });
}

#[test]
fn an_aggregate_without_groups_has_a_row_while_its_table_is_empty() {
    for_each_seed(&[GRAND_TOTAL], |simulation| {
        simulation.start_and_assert_converges();
        let empty_row = simulation.get_document(GRAND_TOTAL, "-1");
        assert_eq!(empty_row, Some(vec![-1, 0, -1, -1, -1, 0, -1, 0, 0]));
        simulation.insert(Child, [1, 1, 1]);
        simulation.assert_converges();
        simulation.database.truncate(Child);
        simulation.assert_converges();
        assert_eq!(simulation.get_document(GRAND_TOTAL, "-1"), empty_row);
    });
}

#[test]
fn a_new_root_table_deletes_only_the_documents_that_it_does_not_produce() {
    for_each_seed(&[TOTALS], |simulation| {
        for id in 0..20 {
            simulation.insert(Child, [id, id, id + 1]);
        }
        simulation.routes[0].version = 2;
        simulation.start_and_assert_converges();
        // The keys are 0 to 19 in versions 0 and 2, and 1 to 20 in version 1.
        for (version, delete_count) in [(0, 0), (1, 1), (2, 2), (0, 2)] {
            simulation.reload_version(version);
            simulation.assert_converges();
            assert_eq!(simulation.server.delete_count, delete_count);
        }
    });
}

#[test]
fn a_new_root_table_that_drops_most_documents_waits_for_confirmation() {
    for_each_seed(&[TOTALS], |simulation| {
        simulation.insert_groups(30);
        simulation.routes[0].version = 2;
        simulation.start_and_assert_converges();
        simulation.reload_version(0);
        simulation.run_until_quiescent().unwrap();
        let status = simulation.get_status().unwrap();
        assert_eq!((status.routes[0].state, status.refreshes[0].step), (RouteState::Held, RefreshStep::Held));
        assert_eq!(simulation.count_documents(), 30);

        simulation.resync(true);
        simulation.assert_converges();
    });
}

#[test]
fn the_held_refresh_of_an_unchanged_derived_table_stays_held() {
    for_each_seed(&[RouteKind::Query(QueryKind::TotalsChangelog)], |simulation| {
        for id in 0..20 {
            simulation.insert(Child, [id, 0, id + 1]);
        }
        // Version 1 has 20 groups, and version 0 has one.
        simulation.routes[0].version = 1;
        simulation.start_and_assert_converges();
        simulation.reload_version(0);
        simulation.run_until_quiescent().unwrap();
        assert_eq!(simulation.get_status().unwrap().routes[0].state, RouteState::Held);

        simulation.resync(true);
        simulation.assert_converges();
    });
}

#[test]
fn the_data_of_a_removed_query_is_collected() {
    for_each_seed(&[JOINED_TOTALS], |simulation| {
        simulation.insert_groups(30);
        simulation.start_and_assert_converges();
        simulation.routes.clear();
        simulation.reload().unwrap();
        simulation.take_random_step().unwrap();
        simulation.restart().unwrap();
        simulation.assert_converges();
        for keyspace in
            [Keyspace::Groups, Keyspace::GroupValues, Keyspace::DependentRows, Keyspace::LookupRows]
        {
            assert_eq!(simulation.count_keys(keyspace), 0, "{keyspace:?}");
        }
        // The route's own output index is retained, like that of any removed route.
        assert_eq!(simulation.count_keys(Keyspace::Outputs), 3);
    });
}

#[test]
fn deleted_rows_leave_no_group_in_the_state() {
    for_each_seed(&[RouteKind::Query(QueryKind::Histogram)], |simulation| {
        simulation.insert_groups(30);
        simulation.start_and_assert_converges();
        (0..30).for_each(|id| simulation.delete(Child, id));
        simulation.assert_converges();
        for keyspace in [Keyspace::Groups, Keyspace::GroupValues, Keyspace::Outputs] {
            assert_eq!(simulation.count_keys(keyspace), 0, "{keyspace:?}");
        }
    });
}

#[test]
fn a_dropped_table_of_a_pattern_is_subtracted() {
    for_each_seed(&[RouteKind::Query(QueryKind::Union)], |simulation| {
        simulation.insert_groups(6);
        simulation.insert(Keyless, [1, 0, 1]);
        simulation.start_and_assert_converges();
        simulation.database.drop_table(Keyless);
        simulation.assert_converges();
    });
}

#[test]
fn a_feeder_is_reported_under_the_name_of_its_owner() {
    for_each_seed(&[JOINED_TOTALS], |simulation| {
        simulation.routes[0].defect = Defect::Faulty;
        simulation.insert_groups(3);
        simulation.insert(Child, [3, 0, POISON_VALUE]);
        simulation.is_once = true;
        simulation.restart().unwrap();
        let incomplete_work = simulation.run_until_finished().unwrap().concat();
        assert!(incomplete_work.starts_with("route `Query(JoinedTotals)` has 1 parked"), "{incomplete_work}");
        assert!(incomplete_work.contains("shop.child (id=3)"), "{incomplete_work}");

        let status = simulation.get_status().unwrap();
        let [route] = &status.routes[..] else { panic!("the status has {} routes", status.routes.len()) };
        assert_eq!((route.state, route.parked, route.rows), (RouteState::Degraded, 1, 4));
        assert_eq!(
            (route.table.as_str(), &route.lookup_tables[..]),
            ("shop.child", &["parent".to_owned()][..])
        );
        assert!(!serde_json::to_string(&status).unwrap().contains("_rowmill"));
    });
}

#[test]
fn a_missing_table_blocks_the_first_load_with_a_fault() {
    for_each_seed(&[GRAND_TOTAL], |simulation| {
        simulation.database.drop_table(Child);
        simulation.is_once = true;
        simulation.restart().unwrap();
        let incomplete_work = simulation.run_until_finished().unwrap();
        assert_eq!(
            incomplete_work,
            ["route `Query(GrandTotal)` waits: the source has no readable table shop.child"]
        );
        assert_eq!(simulation.server.write_count, 0);
    });
}

#[test]
fn an_oversized_list_is_a_fault_until_it_shrinks() {
    for_each_seed(&[TOTALS], |simulation| {
        simulation.max_batch_size = 200;
        simulation.insert_groups(3);
        simulation.start_and_assert_converges();
        (10..500).for_each(|id| simulation.insert(Child, [id, 0, 1]));
        simulation.run_until_quiescent().unwrap();
        simulation.restart().unwrap();
        simulation.run_until_quiescent().unwrap();
        let problems = simulation.get_status().unwrap().problems.concat();
        assert!(problems.starts_with("route `Query(Totals)` does not update 1 groups"), "{problems}");

        (10..100).for_each(|id| simulation.delete(Child, id));
        simulation.assert_converges();
    });
}

#[test]
fn a_position_is_delivered_only_after_every_derived_table() {
    let routes = [RouteKind::Query(QueryKind::Histogram), RouteKind::Query(QueryKind::ParentTotals)];
    for_each_seed(&routes, |simulation| {
        simulation.insert_groups(12);
        simulation.start_and_assert_converges();
        for id in 0..3 {
            simulation.update(Parent, [id, 0, 5]);
            simulation.delete(Child, id);
            let end_position = Some((0, simulation.database.log.len() as u64));
            while simulation.get_status().unwrap().source.delivered != end_position {
                simulation.take_random_step().unwrap();
            }
            simulation.check_targets().unwrap();
        }
    });
}

#[test]
fn a_changelog_gets_a_delete_for_each_row_that_an_edit_removes() {
    for_each_seed(&[RouteKind::Query(QueryKind::TotalsChangelog)], |simulation| {
        for id in 0..20 {
            simulation.insert(Child, [id, id, id + 1]);
        }
        simulation.start_and_assert_converges();
        // The keys are 0 to 19 in versions 0 and 2, and 1 to 20 in version 1.
        for (version, delete_count) in [(1, 1), (0, 2), (2, 2)] {
            simulation.reload_version(version);
            simulation.assert_converges();
            assert_eq!(simulation.server.delete_count, delete_count);
        }
        simulation.reload_version(1);
        simulation.delete(Child, 5);
        simulation.take_random_step().unwrap();
        simulation.restart().unwrap();
        simulation.assert_converges();
        assert_eq!(simulation.count_keys(Keyspace::EmittedKeys), 19);
    });
}
