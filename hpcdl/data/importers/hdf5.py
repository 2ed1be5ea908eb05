"""Reads arrays from HDF5 files written by h5py, MATLAB 7.3, netCDF-4, PyTables or pandas."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from hpcdl.data import HostArray
from hpcdl.data.import_report import ImportReport
from hpcdl.data.importers.streams import MOST_SAMPLE_BYTES, ArrayStream
from hpcdl.errors import UserError, import_extra
from hpcdl.files import explained
from hpcdl.text import storable

OTHER_FORMATS = {
    b"CDF": "classic netCDF. Convert it with `nccopy -k nc4`",
    b"MATLAB 5": "a MAT-file from before version 7.3. Save it with -v7.3",
    b"PK": "a zip archive. For an npz file use `hpcdl import npz`",
}
NETCDF_FILLS = (-32767, -2147483647, 9.969209968386869e36)  # where no _FillValue is given
NETCDF_DIMENSION = "This is a netCDF dimension but not a netCDF variable"
MATLAB_NUMBERS = re.compile(r"double|single|logical|u?int\d+")


class _Rows:
    """An HDF5 array that is read when it is sliced, following its writer's conventions."""

    def __init__(
        self, name: str, array: h5py.Dataset, field: str, transpose: bool, report: ImportReport
    ) -> None:
        self._name, self._array, self._field, self._report = name, array, field, report
        # MATLAB is column-major, so its arrays are stored with their axes reversed.
        self._transpose = transpose != ("MATLAB_class" in array.attrs)
        try:
            stored = array.dtype[field] if field else array.dtype
        except (TypeError, ValueError) as error:
            raise UserError(f"{name} has a number type that NumPy lacks ({error}).") from error
        self._is_text = h5py.check_string_dtype(stored.base) is not None
        matlab_class = _text(array, "MATLAB_class")
        if matlab_class and not MATLAB_NUMBERS.fullmatch(matlab_class):
            raise UserError(f"{name} is a MATLAB {matlab_class} array. Save a matrix of numbers.")
        if stored.base.kind not in "biuf" and not self._is_text:
            kind = "references" if h5py.check_ref_dtype(stored.base) else stored
            raise UserError(f"{name} holds {kind}, not numbers or text. Save a plain array.")
        if array.is_virtual or array.external:
            raise UserError(f"{name} keeps its values in other files. Import those instead.")
        self.dtype = stored.base
        is_empty = array.shape is None or "MATLAB_empty" in array.attrs
        shape = (0,) if is_empty else array.shape or (1,)
        self.shape = (shape[::-1] if self._transpose else shape) + stored.shape
        if all(shape):
            self._check_storage()

    def _check_storage(self) -> None:
        """Refuse an array that was mostly never written, since a tiny file can claim any shape."""
        array = self._array
        stored = array.id.get_storage_size()
        if array.chunks:
            chunk = math.prod(array.chunks) * array.dtype.itemsize
            if chunk > MOST_SAMPLE_BYTES:
                raise UserError(
                    f"{self._name} has chunks of {chunk:,} bytes, over the limit of "
                    f"{MOST_SAMPLE_BYTES >> 30} GiB. Make them smaller with `h5repack`."
                )
            stored = array.id.get_num_chunks() * chunk
        claimed = math.prod(array.shape) * array.dtype.itemsize
        if not stored or claimed - stored > MOST_SAMPLE_BYTES:
            raise UserError(
                f"{self._name} has the shape {array.shape}, but {claimed - stored:,} of its "
                f"{claimed:,} bytes were never written."
            )
        if array.chunks:
            sides = zip(array.shape, array.chunks, strict=True)
            chunks = math.prod(-(-size // side) for size, side in sides)
            self._report.warn(
                "chunks that were never written, and so hold a fill value",
                self._name,
                count=chunks - array.id.get_num_chunks(),
                cure="Did the program that wrote them finish?",
            )
        if "scale_factor" in array.attrs or "add_offset" in array.attrs:
            self._report.changed("arrays unpacked by their scale and offset", self._name)

    def __getitem__(self, rows: slice) -> HostArray:
        source = self._array.fields(self._field) if self._field else self._array
        try:
            if not self._array.shape:
                values = np.asarray(source[()])[None]
            else:
                values = source[..., rows].T if self._transpose else source[rows]
        except OSError as error:
            raise UserError(f"{self._name} cannot be read: {self._cause(error)}") from error
        if self._is_text:
            return np.asarray(values.astype("S"))
        with _parsing(self._name, "has a scale, offset, range or fill value that does not fit it"):
            return np.asarray(self._unpacked(values))

    def _unpacked(self, values: HostArray) -> HostArray:
        """Apply netCDF's scale and offset, and turn values that it marks as missing into NaN."""
        attributes = self._array.attrs
        marks = [attributes[name] for name in ("_FillValue", "missing_value") if name in attributes]
        if not self._field and self._array.fillvalue.item() in NETCDF_FILLS:
            marks.append(self._array.fillvalue)
        missing = np.isin(values, [mark for each in marks for mark in np.ravel(each)])
        if attributes.get("_Unsigned") in ("true", b"true"):
            values = values.view(values.dtype.str.replace("i", "u"))
        elif not self._field and (fill := self._array.fillvalue):
            self._report.warn(
                "values that are their array's own fill value, and are kept as numbers",
                f"{fill} in {self._name}",
                count=int(((values == fill) & ~missing).sum()),
                cure="If they are missing, fill them in.",
            )
        stored = values
        if "scale_factor" in attributes or "add_offset" in attributes:
            scale = np.float64(attributes.get("scale_factor", 1))
            values = values * scale + attributes.get("add_offset", 0)
        missing |= self._invalid(stored, values)
        return np.where(missing, np.nan, values) if missing.any() else values

    def _invalid(self, stored: HostArray, unpacked: HostArray) -> HostArray:
        """Return where values are out of range. Only float limits on integers apply unpacked."""
        attributes, invalid = self._array.attrs, np.zeros(stored.shape, bool)
        ends = [attributes.get("valid_min"), attributes.get("valid_max")]
        for end, is_beyond in zip(
            attributes.get("valid_range", ends), (np.less, np.greater), strict=True
        ):
            if end is not None and (end := np.ravel(end)).dtype.kind in "iuf":
                is_unpacked = end.dtype.kind == "f" and stored.dtype.kind != "f"
                if end.dtype == self.dtype or stored.dtype.kind == "f":
                    end = end.astype(stored.dtype)  # also for _Unsigned
                invalid |= is_beyond(unpacked if is_unpacked else stored, end)
        return invalid

    def _cause(self, error: OSError) -> str:
        filters = self._array.id.get_create_plist()
        for number, _, _, name in map(filters.get_filter, range(filters.get_nfilters())):
            if not h5py.h5z.filter_avail(number):
                return (
                    f"it is compressed with {name.decode() or number}, which HDF5 lacks here. "
                    "In the hpcdl checkout, run: pip install '.[hdf5]'"
                )
        return f"{error}. Is the file damaged?"


class Hdf5File:
    """An open HDF5 file. A column of a table has the name PATH:COLUMN."""

    def __init__(self, path: Path, file: h5py.File) -> None:
        self._path, self._file = path, file
        self._arrays: dict[str, tuple[h5py.Dataset, str]] = {}
        file.visititems(self._register)

    def _register(self, key: str, node: Any) -> None:
        if isinstance(node, h5py.Dataset) and not {"#refs#", "_i_table"} & set(key.split("/")):
            if _text(node, "NAME").startswith(NETCDF_DIMENSION):
                return
            fields: tuple[str, ...] = ()
            with suppress(TypeError, ValueError):  # reading the array will report the cause
                fields = node.dtype.names or ()
            self._arrays |= {f"{key}:{name}": (node, name) for name in fields} or {key: (node, "")}

    def names(self) -> list[str]:
        return list(self._arrays)

    def has(self, key: str) -> bool:
        """Return whether an array exists, even under a link that `names` does not list."""
        for path in () if key in self._arrays else filter(None, [key, key.rpartition(":")[0]]):
            with _parsing(f"{self._path}[{path}]", "is a link that leads nowhere"):
                if self._file.get(path, getlink=True):
                    self._register(path, self._file[path])
        return key in self._arrays

    def stream(self, key: str, transpose: bool, report: ImportReport | None = None) -> ArrayStream:
        name, (array, field) = f"{self._path}[{key}]", self._arrays[key]
        with _parsing(name, "is damaged"):
            rows = _Rows(name, array, field, transpose, report or ImportReport())
            unit = _text(array, "units") or _text(array, "unit")
            return replace(ArrayStream.from_array(name, rows), unit=storable(unit.strip()))


def _text(array: h5py.Dataset, attribute: str) -> str:
    value = array.attrs.get(attribute, "")
    value = value.item() if isinstance(value, np.ndarray) and value.size == 1 else value
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)


@contextmanager
def _parsing(name: object, fault: str) -> Iterator[None]:
    """Explain h5py's errors, which come in many types and only when a part is first read."""
    try:
        yield
    except (OSError, RuntimeError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"{name} {fault} ({error}).") from error


@contextmanager
def open_hdf5(path: Path) -> Iterator[Hdf5File]:
    with suppress(UserError):
        import_extra("hdf5plugin", "hdf5")  # registers further compression filters
    with explained("read", path), path.open("rb") as raw:
        start = raw.read(8)
    try:
        file = h5py.File(path, "r", locking=False)
    except OSError as error:
        known = (what for magic, what in OTHER_FORMATS.items() if start.startswith(magic))
        raise UserError(f"{path} is {next(known, f'not a valid HDF5 file ({error})')}.") from error
    with file:
        with _parsing(path, "is damaged"):
            arrays = Hdf5File(path, file)
        yield arrays
