// Idempotency shows a payment that is sent three times, and charged once.
// Set DLOCK_URL to run it on a real server.
package main

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"

	"github.com/dlock/dlock"
	_ "github.com/dlock/dlock/backend/all"
	"github.com/dlock/dlock/once"
)

func main() {
	client, err := dlock.Open(context.Background(), cmp.Or(os.Getenv("DLOCK_URL"), "mem://"))
	if err != nil {
		log.Fatal(err)
	}
	defer client.Close()

	charges := 0
	pay := func(w http.ResponseWriter, _ *http.Request) {
		// A process can die after the charge and before its record. With a real payment
		// service, send the key along, so that it too knows a repeat.
		charges++
		w.WriteHeader(http.StatusCreated)
		fmt.Fprintln(w, "receipt", charges)
	}
	user := func(*http.Request) string { return "ann" } // whom your authentication has found
	shop := once.Handler(client, user, http.HandlerFunc(pay))

	key := rand.Text() // the caller picks one for each payment
	for _, order := range []string{"one book", "one book", "one book", "two books"} {
		r, w := httptest.NewRequest(http.MethodPost, "/pay", strings.NewReader(order)), httptest.NewRecorder()
		r.Header.Set("Idempotency-Key", key)
		shop.ServeHTTP(w, r)
		fmt.Print(w.Code, " ", w.Body)
	}
	fmt.Println("charges:", charges)
}
