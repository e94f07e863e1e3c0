"""The ORM class of each sensor's traffic counts."""

from datetime import datetime

from sqlalchemy import BigInteger, ForeignKey
from sqlalchemy.orm import Mapped, mapped_column

from picket.app.db.tables import Base


class SensorCountRow(Base):
    """The connections that a stream received in one period of the server's clock."""

    __tablename__ = "sensor_counts"

    stream_id: Mapped[int] = mapped_column(
        ForeignKey("streams.id", ondelete="CASCADE"), primary_key=True
    )
    period: Mapped[datetime] = mapped_column(primary_key=True)
    connection_count: Mapped[int] = mapped_column(BigInteger)
    scored_count: Mapped[int] = mapped_column(BigInteger)
    flagged_count: Mapped[int] = mapped_column(BigInteger)
