package fence

import (
	"database/sql"
	_ "embed" // for the schemas
	"errors"
	"slices"
	"strings"
)

// Dialect is a kind of database.
type Dialect int

// The databases that a [DB] works on.
const (
	Postgres Dialect = iota + 1
	MySQL            // MariaDB too
	SQLite
)

// A dialect is what differs between the databases. Every statement of this package
// has each of $1 to $4 at most once and in order, so that they can all become "?".
type dialect struct {
	schema   string
	quote    string // around a table's name
	numbered bool   // parameters are written $1
	now      string // replaces NOW_MS: the database's clock, in Unix milliseconds

	// The two upserts leave their row locked whether or not it existed, and wait for
	// a rival that has it. A SELECT FOR UPDATE cannot lock a row that is not there.
	raiseTokens, lockKey string
	// forUpdate makes MySQL read the row that was just locked, and not its snapshot's.
	forUpdate string

	purge       string // deletes up to $1 expired keys, and passes over those in use
	migrateLock string // empty where creating a table twice at once is safe

	// At the level latest, a statement sees what is committed and locks no gaps between
	// rows. At snapshot, all reads see one moment. SQLite has no levels to choose from.
	latest, snapshot sql.IsolationLevel
	// conflict reports whether the database gave up a transaction because of another.
	conflict func(error) bool
}

var (
	//go:embed schema/postgres.sql
	postgresSchema string
	//go:embed schema/mysql.sql
	mysqlSchema string
	//go:embed schema/sqlite.sql
	sqliteSchema string
)

const (
	insertTokens = `INSERT INTO dlock_tokens (name, token, write_token) VALUES ($1, $2, $3) `
	insertKey    = `INSERT INTO dlock_results (name, expires, done) VALUES ($1, 0, FALSE) `
)

var dialects = map[Dialect]*dialect{
	Postgres: {
		schema: postgresSchema, quote: `"`, numbered: true,
		now: `CAST(EXTRACT(EPOCH FROM statement_timestamp()) * 1000 AS BIGINT)`,
		raiseTokens: insertTokens + `ON CONFLICT (name) DO UPDATE SET token = GREATEST(dlock_tokens.token, excluded.token),
			write_token = GREATEST(dlock_tokens.write_token, excluded.write_token)`,
		lockKey: insertKey + `ON CONFLICT (name) DO UPDATE SET done = dlock_results.done`,
		purge: `DELETE FROM dlock_results WHERE name IN
			(SELECT name FROM dlock_results WHERE expires < NOW_MS ORDER BY expires LIMIT $1 FOR UPDATE SKIP LOCKED)`,
		migrateLock: `SELECT pg_advisory_xact_lock(431315968875)`, // "dlock" in ASCII
		latest:      sql.LevelReadCommitted, snapshot: sql.LevelRepeatableRead,
		conflict: func(err error) bool {
			var e interface{ SQLState() string }
			return errors.As(err, &e) && (e.SQLState() == "40001" || e.SQLState() == "40P01")
		},
	},
	MySQL: {
		schema: mysqlSchema, quote: "`",
		now: `(TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(3)) DIV 1000)`,
		raiseTokens: insertTokens + `ON DUPLICATE KEY UPDATE token = GREATEST(token, VALUES(token)),
			write_token = GREATEST(write_token, VALUES(write_token))`,
		lockKey:   insertKey + `ON DUPLICATE KEY UPDATE done = done`,
		forUpdate: ` FOR UPDATE`,
		purge: `DELETE dlock_results FROM
			(SELECT name FROM dlock_results WHERE expires < NOW_MS ORDER BY expires LIMIT $1 FOR UPDATE SKIP LOCKED) AS expired
			STRAIGHT_JOIN dlock_results FORCE INDEX (PRIMARY) ON dlock_results.name = expired.name`,
		latest: sql.LevelReadCommitted, snapshot: sql.LevelRepeatableRead,
		// A deadlock, and a row that has changed since the snapshot.
		conflict: beginsWith("Error 1213", "Error 1020"),
	},
	SQLite: {
		schema: sqliteSchema, quote: `"`,
		now: `CAST((julianday('now') - 2440587.5) * 86400000 AS INTEGER)`,
		raiseTokens: insertTokens + `ON CONFLICT (name) DO UPDATE SET token = max(token, excluded.token),
			write_token = max(write_token, excluded.write_token)`,
		lockKey:  insertKey + `ON CONFLICT (name) DO UPDATE SET done = done`,
		purge:    `DELETE FROM dlock_results WHERE name IN (SELECT name FROM dlock_results WHERE expires < NOW_MS LIMIT $1)`,
		conflict: beginsWith("database is locked", "database table is locked", "sqlite3: database is locked"),
	},
}

// beginsWith recognises an error by its text, for drivers whose errors have no
// method in common. It looks only at the start, because a message can quote a
// user's data further on.
func beginsWith(prefixes ...string) func(error) bool {
	var match func(error) bool
	match = func(err error) bool {
		if err == nil {
			return false
		}
		if joined, ok := err.(interface{ Unwrap() []error }); ok {
			return slices.ContainsFunc(joined.Unwrap(), match)
		}
		begins := func(prefix string) bool { return strings.HasPrefix(err.Error(), prefix) }
		return slices.ContainsFunc(prefixes, begins) || match(errors.Unwrap(err))
	}
	return match
}

// replacer works in one pass, so nothing in the prefix is replaced in its turn.
func (d *dialect) replacer(prefix string) *strings.Replacer {
	pairs := []string{"NOW_MS", d.now}
	for _, name := range []string{"tokens", "results", "expiry"} {
		pairs = append(pairs, "dlock_"+name, d.quote+strings.ReplaceAll(prefix, d.quote, d.quote+d.quote)+name+d.quote)
	}
	if !d.numbered {
		pairs = append(pairs, "$1", "?", "$2", "?", "$3", "?", "$4", "?")
	}
	return strings.NewReplacer(pairs...)
}
