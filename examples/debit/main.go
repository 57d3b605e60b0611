// Debit shows a fencing token at work in a SQL database. A worker checks a
// balance, freezes, and loses its lock. Another spends the money. When the first
// wakes up and writes, the database refuses it.
//
// It is a module of its own: run it from this folder. Set DLOCK_URL to take the
// locks on a real server.
package main

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"log"
	"os"

	_ "modernc.org/sqlite"

	"github.com/dlock/dlock"
	_ "github.com/dlock/dlock/backend/all"
)

var (
	errStale = errors.New("the database has seen a newer token")
	errFunds = errors.New("not enough money")
)

func main() {
	if err := run(context.Background(), cmp.Or(os.Getenv("DLOCK_URL"), "mem://")); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, url string) error {
	client, err := dlock.Open(ctx, url)
	if err != nil {
		return err
	}
	defer client.Close()
	db, err := openBank(ctx)
	if err != nil {
		return err
	}
	defer db.Close()
	account := client.Mutex("account:42")

	frozen, err := account.Lock(ctx)
	if err != nil {
		return err
	}
	defer frozen.Unlock()
	seen, err := read(ctx, db, 42, frozen.Token())
	if err != nil {
		return err
	}
	fmt.Println("the first worker sees", seen, "and freezes")
	if err := client.ForceBreak(ctx, "account:42"); err != nil { // stands for its lease running out
		return err
	}

	err = dlock.Do(ctx, account, func(ctx context.Context, lease *dlock.Lease) error {
		return debit(ctx, db, 42, 100, lease.Token())
	})
	if err != nil {
		return err
	}
	fmt.Println("the second worker debits 100")

	fmt.Println("the first wakes up and debits 30:", write(ctx, db, 42, seen-30, frozen.Token()))
	var balance int64
	if err := db.QueryRowContext(ctx, `SELECT balance FROM accounts WHERE id = 42`).Scan(&balance); err != nil {
		return err
	}
	fmt.Println("the balance is", balance)
	return nil
}

func debit(ctx context.Context, db *sql.DB, id, amount, token int64) error {
	balance, err := read(ctx, db, id, token)
	if err != nil {
		return err
	}
	if balance < amount {
		return errFunds
	}
	return write(ctx, db, id, balance-amount, token)
}

// read records the token as it reads. Otherwise an earlier holder could still
// write between this holder's read and its write.
func read(ctx context.Context, db *sql.DB, id, token int64) (balance int64, err error) {
	err = db.QueryRowContext(ctx,
		`UPDATE accounts SET token = $2 WHERE id = $1 AND token <= $2 RETURNING balance`, id, token).Scan(&balance)
	if errors.Is(err, sql.ErrNoRows) {
		return 0, errStale
	}
	return balance, err
}

// write checks the token in the statement that changes the row, so that no pause
// can come between the two. RETURNING shows whether the row matched. A count of
// affected rows would not do on MySQL or MariaDB, where it leaves out a row that
// was given the values it had.
func write(ctx context.Context, db *sql.DB, id, balance, token int64) error {
	err := db.QueryRowContext(ctx,
		`UPDATE accounts SET balance = $2 WHERE id = $1 AND token = $3 RETURNING id`, id, balance, token).Scan(&id)
	if errors.Is(err, sql.ErrNoRows) {
		return errStale
	}
	return err
}

func openBank(ctx context.Context) (*sql.DB, error) {
	db, err := sql.Open("sqlite", ":memory:")
	if err != nil {
		return nil, err
	}
	db.SetMaxOpenConns(1) // each connection would have a database of its own
	_, err = db.ExecContext(ctx, `
		CREATE TABLE accounts (id BIGINT PRIMARY KEY, balance BIGINT NOT NULL, token BIGINT NOT NULL);
		INSERT INTO accounts VALUES (42, 100, 0)`)
	return db, err
}
