"""Read-only queries for users, versions and scored blocks. No query loads a profile's archive."""

from sqlalchemy import ColumnElement, func, select
from sqlalchemy.orm import Session

from picket.app.db.tables import LearnedBlockRow, ModelRow, ScoredBlockRow, UserStateRow, VersionRow
from picket.app.profiles.store import USERS
from picket.app.schemas.users import (
    BlockHistory,
    ScoredBlock,
    UserDetail,
    UserPage,
    UserRead,
    UserVersionRead,
)

DEFAULT_PAGE_SIZE = 100


def list_users(
    session: Session, *, search: str = "", after: str | None = None, limit: int = DEFAULT_PAGE_SIZE
) -> UserPage:
    """Return a page of the users whose names contain `search`, sorted by name.

    `after` is the pagination cursor: the `next` field of the previous page.
    """
    matches_search = ModelRow.name.icontains(search, autoescape=True)
    total = session.execute(
        select(func.count(ModelRow.id)).where(ModelRow.kind == USERS.kind, matches_search)
    ).scalar_one()
    condition = matches_search & (ModelRow.name > after) if after else matches_search
    users = _read_users(session, condition, limit + 1)
    next_cursor = users[limit - 1].user if len(users) > limit else None
    return UserPage(users=users[:limit], total=total, next=next_cursor)


def describe_user(session: Session, user: str) -> UserDetail:
    """Return the state and all versions of `user`, or raise `NotFoundError`."""
    users = _read_users(session, ModelRow.name == user, limit=1)
    if not users:
        raise USERS.build_not_found_error(user)
    versions = [
        describe_user_version(user, row, live=row.number == users[0].version)
        for row in USERS.get_model(session, user).versions
    ]
    return UserDetail(**dict(users[0]), versions=versions)


def describe_user_version(user: str, row: VersionRow, *, live: bool) -> UserVersionRead:
    """Return the response model for the version in `row`."""
    return UserVersionRead(
        user=user,
        version=row.number,
        live=live,
        created_at=row.created_at,
        created_by=row.created_by,
        **row.summary,
    )


def list_scored_blocks(
    session: Session, user: str, *, limit: int = DEFAULT_PAGE_SIZE
) -> BlockHistory:
    """Return the verdicts of the user's last `limit` observed blocks, oldest first."""
    rows = session.scalars(
        select(ScoredBlockRow)
        .filter_by(model_id=USERS.get_model(session, user).id)
        .order_by(ScoredBlockRow.number.desc())
        .limit(limit)
    ).all()
    return BlockHistory(blocks=[_describe_block(row) for row in reversed(rows)])


def _describe_block(row: ScoredBlockRow) -> ScoredBlock:
    return ScoredBlock(number=row.number, at=row.at, **row.verdict)


def _read_users(session: Session, condition: ColumnElement[bool], limit: int) -> list[UserRead]:
    last_learned_number = (
        select(func.max(LearnedBlockRow.number))
        .filter_by(version_id=VersionRow.id)
        .scalar_subquery()
    )
    is_latest_block = ScoredBlockRow.number == UserStateRow.blocks
    rows = session.execute(
        select(ModelRow.name, VersionRow, UserStateRow, ScoredBlockRow, last_learned_number)
        .select_from(ModelRow)
        .join(VersionRow, VersionRow.model_id == ModelRow.id)
        .join(UserStateRow, UserStateRow.model_id == ModelRow.id)
        .outerjoin(ScoredBlockRow, (ScoredBlockRow.model_id == ModelRow.id) & is_latest_block)
        .where(ModelRow.kind == USERS.kind, VersionRow.number == ModelRow.live_version, condition)
        .order_by(ModelRow.name)
        .limit(limit)
    )
    return [
        UserRead(
            user=user,
            version=live_version.number,
            learned=learned_block_count or 0,
            method=live_version.summary["method"],
            source=live_version.summary["source"],
            flags=live_version.summary["flags"],
            pending=len(state.pending),
            observed_at=state.observed_at,
            latest_block=_describe_block(latest_block) if latest_block else None,
        )
        for user, live_version, state, latest_block, learned_block_count in rows
    ]
