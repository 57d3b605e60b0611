package fence

import (
	"database/sql"
	"errors"
	"fmt"
	"strings"
	"unicode/utf8"
)

// maxPrefix leaves room for "results" in the 63 bytes at which PostgreSQL silently
// cuts a name short.
const maxPrefix = 56

// DB fences the transactions of one database. It is safe for concurrent use.
type DB struct {
	db        *sql.DB
	dialect   *dialect
	prefix    string
	isolation sql.IsolationLevel
	names     *strings.Replacer // puts the prefix into the SQL
	err       error             // what is wrong with the arguments of New
}

// Option configures a [DB].
type Option func(*DB)

// TablePrefix replaces "dlock_" in the names of the tables dlock_tokens and
// dlock_results. It is literal text of up to 56 bytes, so a dot does not name a schema.
func TablePrefix(prefix string) Option { return func(f *DB) { f.prefix = prefix } }

// Isolation sets the level of the transactions, in place of the connection's
// default. Fencing is sound at every level.
func Isolation(level sql.IsolationLevel) Option { return func(f *DB) { f.isolation = level } }

// New returns a DB over db, which stays the caller's to close. It does no I/O. If
// an argument is wrong, every method says so.
func New(db *sql.DB, d Dialect, opts ...Option) *DB {
	f := &DB{db: db, dialect: dialects[d], prefix: "dlock_"}
	if f.err = f.configure(opts); f.err == nil {
		f.names = f.dialect.replacer(f.prefix)
	}
	return f
}

func (f *DB) configure(opts []Option) error {
	for _, opt := range opts {
		if opt == nil {
			return errors.New("fence: an Option is nil")
		}
		opt(f)
	}
	switch {
	case f.dialect == nil:
		return errors.New("fence: the dialect must be Postgres, MySQL or SQLite")
	case len(f.prefix) > maxPrefix || !utf8.ValidString(f.prefix) || strings.ContainsRune(f.prefix, 0):
		return fmt.Errorf("fence: a table prefix must be UTF-8 of at most %d bytes, with no NUL", maxPrefix)
	}
	return nil
}

// check returns why f cannot reach its database, or nil.
func (f *DB) check() error {
	if f.err == nil && f.db == nil {
		return errors.New("fence: the *sql.DB is nil")
	}
	return f.err
}

// sql turns a statement, written with $1 and the default names, into f's own.
func (f *DB) sql(statement string) string { return f.names.Replace(statement) }
