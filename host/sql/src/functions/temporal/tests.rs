//! The expected results are those of MySQL 8.4.

use crate::functions::sample_row::{assert_errors, assert_refusals, assert_results};

#[test]
fn casts_read_lenient_text_and_numbers() {
    assert_results(&[
        ("CAST('24/2/9 1:2:3 trailing' AS DATETIME)", "2024-02-09 01:02:03"),
        ("CAST('20240229T130405.5' AS DATETIME(2))", "2024-02-29 13:04:05.50"),
        ("CAST('2024-02-29 13:04:05+02:00' AS DATETIME)", "2024-02-29 11:04:05"),
        ("CAST('2024-12-31 23:59:59.5' AS DATETIME)", "2025-01-01 00:00:00"),
        ("CAST('2023-02-29' AS DATE)", "NULL"),
        ("CAST(691231 AS DATE)", "2069-12-31"),
        ("CAST(700101 AS DATE)", "1970-01-01"),
        ("CAST(created_at AS DATETIME(1))", "2024-02-29 13:04:05.7"),
        ("CAST(created_at AS TIME)", "13:04:06"),
        ("CAST('2 3:04' AS TIME)", "51:04:00"),
        ("CAST('900:00:00' AS TIME)", "838:59:59"),
        ("CAST('10:60' AS TIME)", "NULL"),
        ("CAST(-10203.45 AS TIME(1))", "-01:02:03.5"),
        ("CAST('69' AS YEAR)", "2069"),
        ("CAST(1900 AS YEAR)", "NULL"),
        ("TIMESTAMP(datetime_text)", "2024-02-29 13:04:05.000000"),
        ("TIMESTAMP('2024-02-29', '25:00:00.5')", "2024-03-01 01:00:00.5"),
        (r#"DATE(CAST('"2024-02-29x"' AS JSON))"#, "NULL"),
    ]);
}

#[test]
fn zero_dates_are_null_where_a_calendar_day_is_required() {
    assert_results(&[
        ("DATE(zero_date)", "0000-00-00"),
        ("DATE(zero_timestamp)", "NULL"),
        ("DATE('0000-00-00')", "NULL"),
        ("YEAR(zero_date)", "0"),
        ("MONTH('2024-02-00')", "2"),
        ("TO_DAYS(zero_date)", "NULL"),
        ("zero_date + INTERVAL 1 DAY", "NULL"),
        ("UNIX_TIMESTAMP(zero_timestamp)", "0"),
        ("DATE_FORMAT(zero_date, '%Y-%m')", "0000-00"),
        ("zero_date = 0", "1"),
        ("zero_date IN ('0000-00-00', '2024-02-29')", "1"),
        ("updated_at BETWEEN '0000-00-00 00:00:00' AND '2025-01-01'", "1"),
        ("IFNULL(zero_date, leap_day)", "0000-00-00"),
        ("TO_DAYS(IFNULL(zero_date, leap_day))", "739310"),
        ("DATE(COALESCE(zero_date, leap_day)) + INTERVAL 1 DAY", "2024-03-01"),
        ("TO_DAYS(GREATEST(zero_date, leap_day))", "739310"),
    ]);
    assert_errors(&[
        ("IFNULL(zero_timestamp, updated_at)", "IFNULL returns the invalid date"),
        ("LEAST(zero_date, leap_day)", "LEAST returns the invalid date"),
        ("FROM_DAYS(3)", "FROM_DAYS returns the invalid date"),
    ]);
}

#[test]
fn parts_and_weeks_follow_the_calendar() {
    assert_results(&[
        ("QUARTER(leap_day)", "1"),
        ("DAYOFYEAR(leap_day)", "60"),
        ("WEEKDAY(leap_day)", "3"),
        ("DAYOFWEEK(leap_day)", "5"),
        ("DAYNAME(leap_day)", "Thursday"),
        ("MONTHNAME(leap_day)", "February"),
        ("LAST_DAY('2100-02-01')", "2100-02-28"),
        ("TO_DAYS(leap_day)", "739310"),
        ("HOUR(duration)", "100"),
        ("TIME_TO_SEC(duration)", "-360123"),
        ("WEEK('2021-01-01')", "0"),
        ("WEEK('2021-01-01', 2)", "52"),
        ("WEEK('2024-12-30', 3)", "1"),
        ("WEEK('2020-01-01', 4)", "1"),
        ("WEEK('2020-01-01', 5)", "0"),
        ("YEARWEEK('2021-01-01', 1)", "202053"),
        ("EXTRACT(YEAR_MONTH FROM leap_day)", "202402"),
        ("EXTRACT(DAY_MICROSECOND FROM created_at)", "29130405678000"),
        ("EXTRACT(HOUR_SECOND FROM duration)", "-1000203"),
    ]);
}

#[test]
fn additions_keep_the_type_of_their_first_argument() {
    assert_results(&[
        ("leap_day + INTERVAL 1 YEAR", "2025-02-28"),
        ("leap_day - INTERVAL 1 HOUR", "2024-02-28 23:00:00"),
        ("leap_day + INTERVAL 1.5 DAY", "2024-03-02"),
        ("updated_at + INTERVAL 1.25 SECOND", "2024-02-29 13:04:06.25"),
        ("created_at - INTERVAL '1 2:3' DAY_MINUTE", "2024-02-28 11:01:05.678"),
        ("leap_day + INTERVAL '2:3' DAY_MINUTE", "2024-02-29 02:03:00"),
        ("leap_day + INTERVAL '1.5' SECOND_MICROSECOND", "2024-02-29 00:00:01.500000"),
        ("leap_day + INTERVAL '-1-2' YEAR_MONTH", "2022-12-29"),
        ("leap_day + INTERVAL '1:2:3' HOUR_MINUTE", "NULL"),
        ("leap_day + INTERVAL 8000 YEAR", "NULL"),
        ("duration + INTERVAL 101 HOUR", "00:57:57"),
        ("ADDDATE('2024-01-31', 1)", "2024-02-01"),
        ("TIME('2024-01-31' + INTERVAL 1 DAY)", "00:00:00"),
        ("ADDTIME(datetime_text, '11:00:00.5')", "2024-03-01 00:04:05.500000"),
        ("SUBTIME(duration, '800:00:00')", "-838:59:59"),
    ]);
}

#[test]
fn differences_count_whole_units() {
    assert_results(&[
        ("DATEDIFF(created_at, '2023-02-28 23:59:59')", "366"),
        ("TIMEDIFF(created_at, updated_at)", "00:00:00.678"),
        ("TIMEDIFF(leap_day, updated_at)", "NULL"),
        ("TIMESTAMPDIFF(MONTH, '2024-01-31', leap_day)", "0"),
        ("TIMESTAMPDIFF(YEAR, leap_day, '2020-02-29')", "-4"),
        ("TIMESTAMPDIFF(HOUR, created_at, leap_day)", "-13"),
    ]);
}

#[test]
fn formats_write_and_read_every_part() {
    assert_results(&[
        ("DATE_FORMAT(created_at, '%a %b %D %y, %l:%i %p, %f%%')", "Thu Feb 29th 24, 1:04 PM, 678000%"),
        ("DATE_FORMAT(created_at, '%W %M %e %j %T %r')", "Thursday February 29 060 13:04:05 01:04:05 PM"),
        ("DATE_FORMAT('2021-01-01', '%U %u %X-%V %x-%v %w')", "00 00 2020-52 2020-53 5"),
        ("TIME_FORMAT(duration, '%H %h %i')", "-100 04 02"),
        ("TIME_FORMAT(duration, '%M')", "NULL"),
        ("STR_TO_DATE('Feb 9th, 24 12:30 AM', '%b %D, %y %h:%i %p')", "2024-02-09 00:30:00"),
        ("STR_TO_DATE('200442 Monday', '%X%V %W')", "2004-10-18"),
        ("STR_TO_DATE('2024 60', '%Y %j')", "2024-02-29"),
        ("STR_TO_DATE('9.5', '%s.%f')", "00:00:09.500000"),
        ("STR_TO_DATE('2024-02', '%Y-%m')", "NULL"),
        ("STR_TO_DATE('29.02.2024', GET_FORMAT(DATE, 'EUR'))", "2024-02-29"),
    ]);
}

#[test]
fn numbers_convert_to_dates_and_times() {
    assert_results(&[
        ("UNIX_TIMESTAMP(created_at)", "1709211845.678"),
        ("UNIX_TIMESTAMP('1969-12-31')", "0"),
        ("FROM_UNIXTIME(1709211845.25)", "2024-02-29 13:04:05.25"),
        ("FROM_UNIXTIME(0, '%Y')", "1970"),
        ("FROM_UNIXTIME(-1)", "NULL"),
        ("FROM_DAYS(739310)", "2024-02-29"),
        ("MAKEDATE(24, 367)", "2025-01-01"),
        ("MAKETIME(-1, 2, 3.5)", "-01:02:03.5"),
        ("MAKETIME(1, 60, 0)", "NULL"),
        ("SEC_TO_TIME(9999999)", "838:59:59"),
    ]);
}

#[test]
fn comparisons_convert_text_and_constants() {
    assert_results(&[
        ("leap_day = '2024-2-29'", "1"),
        ("leap_day < '2024-02-29 13:04:05'", "1"),
        ("leap_day = datetime_text", "1"),
        ("leap_day IN (datetime_text, '2020-01-01')", "0"),
        ("datetime_text BETWEEN leap_day AND leap_day", "0"),
        ("IF(price, leap_day, updated_at) + 0", "20240229"),
        ("updated_at > 20240301", "0"),
        ("DATE(updated_at) = 240229", "0"),
        ("duration = '-100:2:3'", "1"),
        ("TIME(updated_at) = '13:4:5'", "0"),
    ]);
}

#[test]
fn time_zones_resolve_skipped_and_repeated_times() {
    assert_results(&[
        ("CONVERT_TZ(created_at, '+00:00', '-05:30')", "2024-02-29 07:34:05.678"),
        ("CONVERT_TZ('1960-01-01', '+00:00', '+01:00')", "1960-01-01 00:00:00"),
        ("CONVERT_TZ('2026-07-01 12:00:00', 'UTC', 'America/New_York')", "2026-07-01 08:00:00"),
        ("CONVERT_TZ('2026-03-29 02:30:00.5', 'Europe/Paris', 'UTC')", "2026-03-29 01:00:00.5"),
        ("CONVERT_TZ('2026-10-25 02:30:00', 'europe/paris', 'UTC')", "2026-10-25 00:30:00"),
        ("CONVERT_TZ(created_at, 'UTC', datetime_text)", "NULL"),
    ]);
}

#[test]
fn invalid_constants_and_results_that_depend_on_the_server_are_refused() {
    assert_refusals(&[
        ("YEAR(duration)", "depends on the current date"),
        ("duration + INTERVAL 1 DAY", "depends on the current date"),
        ("UNIX_TIMESTAMP()", "depends on the current time"),
        ("CONVERT_TZ(created_at, 'SYSTEM', 'UTC')", "depends on the server's host"),
        ("CONVERT_TZ(created_at, 'Europe/Pariss', 'UTC')", "unknown time zone `Europe/Pariss`"),
        ("leap_day > '2024-13-01'", "not a valid date"),
        ("DATE '2023-02-29'", "not a valid literal"),
        ("duration = datetime_text", "CAST(... AS TIME)"),
        ("(datetime_text + INTERVAL 1 DAY) + 0", "used as a number"),
        ("ADDTIME(duration, datetime_text + INTERVAL 1 DAY)", "text that a date function returns"),
        ("ADDTIME(IF(price, leap_day, datetime_text), '1:00')", "between a DATE and another type"),
    ]);
}
