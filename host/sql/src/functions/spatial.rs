//! Points and their coordinates.

use anyhow::{Context, bail, ensure};
use rowmill_core::record::DataType;

use super::{Function, FunctionCall};
use crate::error::{EvaluationResult, QueryError, QueryResult};
use crate::expression::{Expression, make_double, make_integer};
use crate::value::{Datum, SqlType};

/// The well-known binary of a point starts with the little-endian marker and the type code 1.
const POINT_HEADER: [u8; 5] = [1, 1, 0, 0, 0];
const CARTESIAN_SRID: u32 = 0;
const WEB_MERCATOR_SRID: u32 = 3857;
/// WGS 84, whose first axis is the latitude.
const WGS84_SRID: u32 = 4326;

pub(super) const FUNCTIONS: &[Function] = &[
    Function::new(&["POINT"], 2..=2, bind_point),
    Function::new(&["ST_X", "ST_Y", "ST_LONGITUDE", "ST_LATITUDE"], 1..=1, bind_coordinate),
    Function::new(&["ST_SRID"], 1..=2, bind_srid),
];

/// A point as MySQL stores it. In a geographic system, `x` is the longitude.
struct Point {
    srid: u32,
    x: f64,
    y: f64,
}

impl Point {
    fn parse(stored: &[u8]) -> Option<Self> {
        let (srid, rest) = stored.split_first_chunk()?;
        let ([x, y], []) = rest.strip_prefix(&POINT_HEADER)?.as_chunks() else { return None };
        Some(Self { srid: u32::from_le_bytes(*srid), x: f64::from_le_bytes(*x), y: f64::from_le_bytes(*y) })
    }

    fn from_argument(value: &Datum, function_name: &str) -> EvaluationResult<Self> {
        Self::parse(&value.to_bytes())
            .with_context(|| format!("the argument of {function_name} is not a POINT"))
    }

    fn to_datum(&self) -> Datum {
        let parts: [&[u8]; 4] =
            [&self.srid.to_le_bytes(), &POINT_HEADER, &self.x.to_le_bytes(), &self.y.to_le_bytes()];
        Datum::Bytes(parts.concat().into())
    }
}

fn take_geometry(call: &mut FunctionCall<'_>) -> QueryResult<Expression> {
    let geometry = call.take_argument();
    if !matches!(geometry.sql_type.data_type, DataType::Geometry | DataType::Bytes { .. } | DataType::Unknown)
    {
        return Err(QueryError::new(format!(
            "{} takes a geometry, not {}",
            call.name,
            geometry.sql_type.describe()
        )));
    }
    Ok(geometry)
}

fn bind_point(mut call: FunctionCall<'_>) -> QueryResult<Expression> {
    let coordinates = call.convert_arguments(make_double)?;
    Ok(Expression::from_strict_call(call.name, coordinates, SqlType::new(DataType::Geometry), |values| {
        Ok(Point { srid: CARTESIAN_SRID, x: values[0].to_double(), y: values[1].to_double() }.to_datum())
    }))
}

fn bind_coordinate(mut call: FunctionCall<'_>) -> QueryResult<Expression> {
    let name = call.name;
    // MySQL 5.7 and MariaDB do not know the order of a system's axes.
    let knows_axes = call.session.text_properties.coerces_to_date;
    Ok(take_geometry(&mut call)?.map(name, SqlType::double(None), move |value| {
        let point = Point::from_argument(&value, name)?;
        let srid = if knows_axes { point.srid } else { CARTESIAN_SRID };
        Ok(Datum::Double(match (name, srid) {
            ("ST_X", CARTESIAN_SRID | WEB_MERCATOR_SRID) | ("ST_Y" | "ST_LONGITUDE", WGS84_SRID) => point.x,
            ("ST_Y", CARTESIAN_SRID | WEB_MERCATOR_SRID) | ("ST_X" | "ST_LATITUDE", WGS84_SRID) => point.y,
            _ => bail!(
                "{name} does not support a point with SRID {srid}\n  fix: use ST_X and ST_Y with SRID 0, 3857 or 4326, or select the geometry itself"
            ),
        }))
    }))
}

fn bind_srid(mut call: FunctionCall<'_>) -> QueryResult<Expression> {
    let geometry = take_geometry(&mut call)?;
    let Some(srid) = call.take_optional_argument() else {
        return Ok(geometry.map(call.name, SqlType::unsigned(4), |value| {
            let srid =
                *value.to_bytes().first_chunk().context("the argument of ST_SRID is not a geometry")?;
            Ok(Datum::Uint(u32::from_le_bytes(srid).into()))
        }));
    };
    let srid = make_integer(srid, call.session)?;
    let constant_srid = srid.get_constant().and_then(|srid| u32::try_from(srid.to_integer()).ok());
    if !matches!(constant_srid, Some(CARTESIAN_SRID | WEB_MERCATOR_SRID | WGS84_SRID)) {
        return Err(QueryError::new("ST_SRID sets only the constant SRID 0, 3857 or 4326"));
    }
    Ok(Expression::from_strict_call(
        call.name,
        vec![geometry, srid],
        SqlType::new(DataType::Geometry),
        |values| {
            let point = Point {
                srid: values[1].to_integer().try_into()?,
                ..Point::from_argument(&values[0], "ST_SRID")?
            };
            let is_in_range = point.x > -180.0 && point.x <= 180.0 && point.y.abs() <= 90.0;
            ensure!(
                point.srid != WGS84_SRID || is_in_range,
                "the longitude `{}` or the latitude `{}` is out of range",
                point.x,
                point.y
            );
            Ok(point.to_datum())
        },
    ))
}
