-- A small shop, for PostgreSQL, MySQL, MariaDB and SQLite. Pat and Lee share an address.

CREATE TABLE address (
    id integer PRIMARY KEY,
    street varchar(80) NOT NULL,
    city varchar(40) NOT NULL,
    postal_code char(5) NOT NULL CHECK (length(postal_code) = 5)
);
CREATE TABLE staff (
    id integer PRIMARY KEY,
    name varchar(40) NOT NULL,
    email varchar(80) NOT NULL,
    address_id integer NOT NULL,
    FOREIGN KEY (address_id) REFERENCES address (id)
);
CREATE TABLE product (
    id integer PRIMARY KEY,
    title varchar(40) NOT NULL
);
CREATE TABLE customer (
    id integer PRIMARY KEY,
    email varchar(80) NOT NULL UNIQUE CHECK (email LIKE '%@%'),
    name varchar(40) NOT NULL,
    phone varchar(20),
    birth_date date,
    address_id integer,
    referred_by integer,
    FOREIGN KEY (address_id) REFERENCES address (id),
    FOREIGN KEY (referred_by) REFERENCES customer (id)
);
CREATE TABLE orders (
    id integer PRIMARY KEY,
    customer_id integer,
    staff_id integer NOT NULL,
    status varchar(10) NOT NULL,
    delivery_note varchar(200),
    FOREIGN KEY (customer_id) REFERENCES customer (id),
    FOREIGN KEY (staff_id) REFERENCES staff (id)
);
CREATE TABLE order_item (
    order_id integer NOT NULL,
    product_id integer NOT NULL,
    quantity integer NOT NULL,
    PRIMARY KEY (order_id, product_id),
    FOREIGN KEY (order_id) REFERENCES orders (id),
    FOREIGN KEY (product_id) REFERENCES product (id)
);

-- No foreign key leads to these two tables.
CREATE TABLE payment (
    id integer PRIMARY KEY,
    customer_id integer NOT NULL,
    amount_cents integer NOT NULL,
    paid_on date NOT NULL
);
CREATE TABLE newsletter (
    email varchar(80) NOT NULL,
    subscribed_on date NOT NULL
);

INSERT INTO address VALUES
    (1, '14 Larkspur Lane', 'Dayton', '45402'),
    (2, '9 Quarry Road', 'Salem', '97301'),
    (3, '1 Market Square', 'Boise', '83702');
INSERT INTO staff VALUES (1, 'Sam Ortiz', 'sam@example.com', 3);
INSERT INTO product VALUES (1, 'Teapot'), (2, 'Kettle');
INSERT INTO customer VALUES
    (1, 'Mary@example.com', 'Mary Okonkwo', '555-0101', '1984-03-09', 1, NULL),
    (2, 'pat@example.com', 'Pat Lindqvist', '555-0102', '1979-11-23', 2, 1),
    (3, 'lee@example.com', 'Lee Lindqvist', NULL, NULL, 2, NULL);
INSERT INTO orders VALUES
    (1, 1, 1, 'delivered', 'The key is under the mat'),
    (2, 1, 1, 'delivered', NULL),
    (3, 2, 1, 'open', 'Ring twice'),
    (4, 3, 1, 'open', 'Leave it at the gate');
INSERT INTO order_item VALUES (1, 1, 1), (1, 2, 1), (2, 1, 2), (3, 2, 1), (4, 1, 1);
INSERT INTO payment VALUES
    (1, 1, 6400, '2026-02-01'),
    (2, 1, 4800, '2026-03-15'),
    (3, 2, 4000, '2026-03-16'),
    (4, 3, 2400, '2026-04-02');
INSERT INTO newsletter VALUES ('mary@example.com', '2026-01-10'), ('lee@example.com', '2026-01-12');
