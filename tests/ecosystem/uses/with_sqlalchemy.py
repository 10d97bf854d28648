import tempfile

from sqlalchemy import create_engine, select
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column


class Base(DeclarativeBase):
    pass


class Item(Base):
    __tablename__ = "items"
    name: Mapped[str] = mapped_column(primary_key=True)


folder = tempfile.TemporaryDirectory()
engine = create_engine(f"sqlite:///{folder.name}/shop.db")
Base.metadata.create_all(engine)


def use():
    with Session(engine) as session, session.begin():
        session.add(Item(name="tea"))
        return {"names": session.scalars(select(Item.name)).all()}
