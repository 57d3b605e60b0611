// Goose lets every replica of a service run its goose migrations as it starts. One
// applies them, and the others wait and find nothing left to do.
//
// It is a module of its own: run it from this folder, with the path of a SQLite
// file. Set DLOCK_URL to a real server, or processes will not share the lock.
package main

import (
	"cmp"
	"context"
	"database/sql"
	"embed"
	"fmt"
	"io/fs"
	"log"
	"math"
	"os"

	"github.com/pressly/goose/v3"
	_ "modernc.org/sqlite"

	"github.com/dlock/dlock"
	_ "github.com/dlock/dlock/backend/all"
	"github.com/dlock/dlock/fence"
	"github.com/dlock/dlock/once"
)

//go:embed migrations
var files embed.FS

func main() {
	if len(os.Args) != 2 {
		log.Fatal("usage: goose FILE")
	}
	applied, err := migrate(context.Background(), cmp.Or(os.Getenv("DLOCK_URL"), "mem://"), os.Args[1])
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println("applied", applied, "migrations")
}

func migrate(ctx context.Context, url, file string) (applied int, err error) {
	client, err := dlock.Open(ctx, url)
	if err != nil {
		return 0, err
	}
	defer client.Close()
	db, err := sql.Open("sqlite", file)
	if err != nil {
		return 0, err
	}
	defer db.Close()
	migrations, err := fs.Sub(files, "migrations")
	if err != nil {
		return 0, err
	}
	provider, err := goose.NewProvider(goose.DialectSQLite3, db, migrations, goose.WithGoMigrations(
		goose.NewGoMigration(1, &goose.GoFunc{RunTx: createFenceTables}, nil),
		goose.NewGoMigration(3, &goose.GoFunc{RunDB: convertToCents}, nil)))
	if err != nil {
		return 0, err
	}

	// Do, and not goose's own Locker interface, which has no way to stop the migrations
	// when the lock is lost.
	err = dlock.Do(ctx, client.Mutex("migrations"), func(ctx context.Context, _ *dlock.Lease) error {
		results, err := provider.Up(ctx)
		applied = len(results)
		return err
	})
	return applied, err
}

func createFenceTables(ctx context.Context, tx *sql.Tx) error {
	statements, err := fence.New(nil, fence.SQLite).Schema()
	if err != nil {
		return err
	}
	for _, statement := range statements {
		if _, err := tx.ExecContext(ctx, statement); err != nil {
			return err
		}
	}
	return nil
}

// convertToCents must not happen twice, even for a replica that froze with its list of
// pending migrations and has lost the lock. A second CREATE TABLE would only fail.
func convertToCents(ctx context.Context, db *sql.DB) error {
	_, err := fence.New(db, fence.SQLite).Once(ctx, "migration 3", func(tx *sql.Tx) ([]byte, error) {
		_, err := tx.ExecContext(ctx, `UPDATE accounts SET balance = balance * 100`)
		return nil, err
	}, once.Keep(math.MaxInt64))
	return err
}
