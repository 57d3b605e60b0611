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
	"github.com/dlock/dlock/fence"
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
	db, err := sql.Open("sqlite", ":memory:")
	if err != nil {
		return err
	}
	defer db.Close()
	db.SetMaxOpenConns(1) // each connection would have a database of its own
	bank, account := fence.New(db, fence.SQLite), client.Mutex("account:42")
	_, err = db.ExecContext(ctx, `CREATE TABLE accounts (id BIGINT, balance BIGINT); INSERT INTO accounts VALUES (42, 100)`)
	if err = errors.Join(err, bank.Migrate(ctx)); err != nil {
		return err
	}

	var balance int64
	check := func(tx *sql.Tx) error {
		return tx.QueryRowContext(ctx, `SELECT balance FROM accounts WHERE id = 42`).Scan(&balance)
	}
	debit := func(amount int64) func(*sql.Tx) error {
		return func(tx *sql.Tx) error {
			return tx.QueryRowContext(ctx, `UPDATE accounts SET balance = balance - ? WHERE id = 42 RETURNING balance`, amount).Scan(&balance)
		}
	}

	frozen, err := account.Lock(ctx)
	if err != nil {
		return err
	}
	defer frozen.Unlock()
	if err := bank.Tx(ctx, frozen, check); err != nil {
		return err
	}
	fmt.Println("the first worker sees", balance, "and freezes")
	if err := client.ForceBreak(ctx, "account:42"); err != nil { // stands for its lease running out
		return err
	}

	err = dlock.Do(ctx, account, func(ctx context.Context, lease *dlock.Lease) error { return bank.Tx(ctx, lease, debit(100)) })
	if err != nil {
		return err
	}
	fmt.Println("the second worker debits 100")

	err = bank.Tx(ctx, frozen, debit(30))
	fmt.Println("the first wakes up, and its debit of 30 is refused:", errors.Is(err, fence.ErrStale))
	fmt.Println("the balance is", balance)
	return nil
}
